import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PATCHSWEEP_EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_weights():
    torch.manual_seed(0)


@pytest.fixture
def public_data():
    if "PATCHSWEEP_TEST_DATA" not in os.environ:
        pytest.skip("PATCHSWEEP_TEST_DATA does not name a folder of public data")
    return Path(os.environ["PATCHSWEEP_TEST_DATA"])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
