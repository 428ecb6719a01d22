import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from patchsweep.cli.main import main

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # benchmarks/gpu.py checks a GPU
if not hasattr(torch.jit, "interface"):  # MONAI, a reference here, needs this part of TorchScript only to be imported
    torch.jit.interface = lambda declared: declared
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a network takes minutes
    max_examples=int(os.environ.get("PATCHSWEEP_EXAMPLES", 25)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_weights():
    torch.manual_seed(0)


@pytest.fixture
def tmp_path(tmp_path_factory):
    """pytest's own has the test's name in it, which a pattern for a message could match."""
    return tmp_path_factory.mktemp("0")


@pytest.fixture
def examples():
    return settings().max_examples


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a command, check its exit status, and return what it printed: its errors if it should fail."""

    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["patchsweep", *command.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output.err if status else output.out + output.err * ("--json" not in command)

    return run


@pytest.fixture
def public_data():
    if "PATCHSWEEP_TEST_DATA" not in os.environ:
        pytest.skip("PATCHSWEEP_TEST_DATA does not name a folder of public data")
    return Path(os.environ["PATCHSWEEP_TEST_DATA"])


@pytest.fixture
def torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    with warnings.catch_warnings(action="ignore"):  # that it is deprecated
        yield torch.jit


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """Small images then take the paths of those that are larger than memory."""
    monkeypatch.setattr("patchsweep.sweep.blocks._MOST_PIXELS", 1500)
    monkeypatch.setattr("patchsweep.formats.lazy.BLOCK_VALUES", 700)
    monkeypatch.setattr("patchsweep.learn.predict._SMALL_BYTES", 0)


@pytest.fixture(autouse=True, scope="session")
def _no_download():
    """Tests of the default model name their backbone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("patchsweep.learn.train.DEFAULT_BACKBONE", "none")
        yield


@pytest.fixture
def one_thread(monkeypatch, set_threads):
    """For many small operators, in this process or its children. Waking a second thread takes longer than they do."""
    set_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
