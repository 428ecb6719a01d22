"""The arrays that callers give a sweeper: what they may be, and where they can be read and written."""

import contextlib
import importlib
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from patchsweep.errors import ArgumentError, extra
from patchsweep.formats import lazy
from patchsweep.formats.images import Image
from patchsweep.formats.lazy import Array, Lazy
from patchsweep.geometry import Region, Shape
from patchsweep.sweep import overlap
from patchsweep.sweep.blocks import Site

_MOST_SENT_BYTES = 1 << 22


def as_array(image: Any) -> Array:
    """Anything that has a shape and can be sliced stays lazy."""
    if isinstance(image, torch.Tensor):
        return (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
    if isinstance(image, str | os.PathLike):
        opened = f"ps.open_image({os.fspath(image)!r})"
        raise ArgumentError(f"the image must be an array of real numbers, not a path; pass {opened}")
    image = image.pixels if isinstance(image, Image) else image if hasattr(image, "shape") else np.asarray(image)
    if np.dtype(image.dtype).kind not in "buif":
        raise ArgumentError(f"the image must be an array of real numbers, not of {image.dtype}")
    return image if isinstance(image, np.ndarray) else lazy.as_lazy(image)


def checked_output(out: Any, shape: Shape, image: Any) -> Any:
    if tuple(getattr(out, "shape", ())) != shape or isinstance(out, torch.Tensor) or np.dtype(out.dtype).kind != "f":
        given = f"{getattr(out, 'dtype', type(out).__name__)} {getattr(out, 'shape', '')}"
        raise ArgumentError(f"out must be a floating-point NumPy or Zarr array of shape {shape}, not {given}")
    in_memory = isinstance(out, np.ndarray)
    if not out.flags.writeable if in_memory else getattr(out, "read_only", False):
        raise ArgumentError("out is read-only")
    if overlap.is_the_image(out, image.pixels if isinstance(image, Image) else image):
        raise ArgumentError("out overlaps the image, whose pixels later tiles still need")
    return out


@contextlib.contextmanager
def safe_to_write(out: Any, image: Any) -> Iterator[Any]:
    """`out`, or else a temporary file that is copied to it at the end, if the image may be read from `out`."""
    are_plain = isinstance(out, np.ndarray) and isinstance(image, np.ndarray | torch.Tensor)
    if are_plain or not overlap.may_feed_the_image(out, image):
        yield out
        return
    with tempfile.TemporaryFile() as file:
        yield (staged := np.memmap(file, np.float32, "w+", shape=out.shape))
        for block in Region.of(out.shape).tiles(lazy.reading_block(out.shape, (1, *stored_object(out)))):
            out[block.index[1:]] = staged[block.index]


def wrong_shape(shape: Shape, channels: int, rank: int, converted: str = "") -> ArgumentError:
    """The error for an image that does not suit a network of so many channels and spatial axes."""
    advice = ""
    if len(shape) == rank + 2 and shape[1] == channels:
        advice = "; pass one image without the batch axis, as image[0]"
    elif len(shape) == rank and channels == 1:
        advice = "; give a grey image its channel axis, as image[None]"
    elif len(shape) == rank + 1 and shape[-1] == channels:
        advice = "; pass np.moveaxis(image, -1, 0)"
    wanted = ", ".join([str(channels), *"zyx"[-rank:]])
    return ArgumentError(
        f"the image has shape {shape}{converted}, but the network takes ({wanted}), channels first{advice}"
    )


def stored_object(out: Any) -> Shape:
    """The spatial size of what is written as a whole: a Zarr shard or chunk, or else a pixel."""
    return tuple(getattr(out, "shards", None) or getattr(out, "chunks", None) or (1,) * len(out.shape))[1:]


def is_shared_zarr(array: Any) -> bool:
    """Whether other processes see the same values."""
    store = getattr(array, "store", None)
    if store is None:
        return False
    storage = importlib.import_module("zarr.storage")
    return isinstance(store, storage.LocalStore | storage.FsspecStore | storage.ObjectStore)


def anchored(array: Any) -> Any:
    """A Zarr array by its absolute path, since workers start in other folders."""
    if not is_shared_zarr(array) or not hasattr(array.store, "root"):
        return array
    zarr = importlib.import_module("zarr")
    store = zarr.storage.LocalStore(array.store.root.absolute(), read_only=array.read_only)
    return zarr.open_array(store, path=array.path, mode="r" if array.read_only else "r+")


def for_workers(image: Any) -> Array | None:
    """The image as workers can read it for themselves, or None if its pixels must be sent to them."""
    if is_shared_zarr(image):
        return as_array(anchored(image))
    pixels = as_array(image)
    if not isinstance(pixels, Lazy):
        return None
    if pixels.reopen:
        return pixels
    if hasattr(image, "dask") and not extra("distributed", "client").futures_of(image):
        with contextlib.suppress(pickle.PicklingError, TypeError):
            if len(extra("cloudpickle", "client").dumps(image)) <= _MOST_SENT_BYTES:
                return Lazy(
                    pixels.shape, pixels.dtype, lambda box: image[box.index].compute(scheduler="sync"), pixels.chunks
                )
    return None


def site_for(client: Any) -> contextlib.AbstractContextManager[Site]:
    if client is None:
        return contextlib.nullcontext(Site())
    extra("distributed", "a cluster")
    return importlib.import_module("patchsweep.sweep.cluster").connected(client)
