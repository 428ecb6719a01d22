"""Train on patches, sweep every pixel."""

import importlib
from typing import TYPE_CHECKING, Any

from patchsweep import origin  # noqa: F401
from patchsweep.errors import Error, Notice

if TYPE_CHECKING:
    from patchsweep.feeds.patches import PatchFeed
    from patchsweep.feeds.records import RecordFeed
    from patchsweep.feeds.regions import RegionFeed
    from patchsweep.formats.boxes import BoxDataset
    from patchsweep.formats.readers import open_image
    from patchsweep.formats.records import Records
    from patchsweep.formats.records.packing import pack
    from patchsweep.formats.torch7 import load_torch7
    from patchsweep.graph.dense import densify
    from patchsweep.learn.convert import convert
    from patchsweep.learn.demo import demo
    from patchsweep.learn.export import export
    from patchsweep.learn.features import features
    from patchsweep.learn.inspection import inspect
    from patchsweep.learn.metrics import evaluate
    from patchsweep.learn.model import Model
    from patchsweep.learn.predict import predict
    from patchsweep.learn.pretrain import pretrain
    from patchsweep.learn.train import train
    from patchsweep.pooling.layers import MaxPool3d, max_pool3d
    from patchsweep.preprocess import Preprocess
    from patchsweep.sweep.sweeper import Sweeper

__all__ = [
    "BoxDataset",
    "Error",
    "MaxPool3d",
    "Model",
    "Notice",
    "PatchFeed",
    "Preprocess",
    "RecordFeed",
    "Records",
    "RegionFeed",
    "Sweeper",
    "convert",
    "demo",
    "densify",
    "evaluate",
    "export",
    "features",
    "inspect",
    "load_torch7",
    "max_pool3d",
    "open_image",
    "pack",
    "predict",
    "pretrain",
    "train",
]

# Each name is imported at its first use, so that the command answers --help without loading PyTorch.
_MODULES = {
    "BoxDataset": "formats.boxes",
    "MaxPool3d": "pooling.layers",
    "Model": "learn.model",
    "PatchFeed": "feeds.patches",
    "Preprocess": "preprocess",
    "RecordFeed": "feeds.records",
    "Records": "formats.records",
    "RegionFeed": "feeds.regions",
    "Sweeper": "sweep.sweeper",
    "convert": "learn.convert",
    "demo": "learn.demo",
    "densify": "graph.dense",
    "evaluate": "learn.metrics",
    "export": "learn.export",
    "features": "learn.features",
    "inspect": "learn.inspection",
    "load_torch7": "formats.torch7",
    "max_pool3d": "pooling.layers",
    "open_image": "formats.readers",
    "pack": "formats.records.packing",
    "predict": "learn.predict",
    "pretrain": "learn.pretrain",
    "train": "learn.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'patchsweep' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"patchsweep.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
