"""Train on patches, sweep every pixel."""

import importlib
from typing import TYPE_CHECKING, Any

from patchsweep.errors import Error

if TYPE_CHECKING:
    from patchsweep.feeds.patches import PatchFeed
    from patchsweep.formats.images import open_image
    from patchsweep.graph.dense import densify
    from patchsweep.learn.demo import demo
    from patchsweep.learn.metrics import evaluate
    from patchsweep.learn.model import Model
    from patchsweep.learn.predict import predict
    from patchsweep.learn.train import train
    from patchsweep.preprocess import Normalise
    from patchsweep.sweep.sweeper import Sweeper

__all__ = [
    "Error",
    "Model",
    "Normalise",
    "PatchFeed",
    "Sweeper",
    "demo",
    "densify",
    "evaluate",
    "open_image",
    "predict",
    "train",
]

# Each name is imported at its first use, so that the command answers --help without loading PyTorch.
_MODULES = {
    "Model": "learn.model",
    "Normalise": "preprocess",
    "PatchFeed": "feeds.patches",
    "Sweeper": "sweep.sweeper",
    "demo": "learn.demo",
    "densify": "graph.dense",
    "evaluate": "learn.metrics",
    "open_image": "formats.images",
    "predict": "learn.predict",
    "train": "learn.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'patchsweep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"patchsweep.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
