"""The arguments that several commands share, and how their text is read."""

import functools
import gc
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import patchsweep as ps
from patchsweep.errors import ArgumentError

Images = Annotated[
    Path, typer.Argument(metavar="IMAGES", help="An image, stack, raster or slide, or a folder of them.")
]
Scribbles = Annotated[Path | None, typer.Option(help="Labels where 0 is unlabelled, paired with the images by stem.")]
Masks = Annotated[Path | None, typer.Option(help="Labels where every value is a class, except --ignore.")]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="VALUE", help="A value or #rrggbb that is no class. Repeatable.")
]
Classes = Annotated[str | None, typer.Option(metavar="NAMES", help="'sky,road' in order of value, or '1=sky,4=road'.")]
Stack = Annotated[bool, typer.Option("--stack", help="A folder holds the slices of one volume.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 2GB.  [default: 4GB]")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="[default: a CUDA card, if there is one]")]
Precision = Annotated[str | None, typer.Option(metavar="float32|bfloat16|tf32", help="Only the first is exact.")]
Stride = Annotated[str, typer.Option(metavar="N", help="Keep the pixels 0, N, 2N and so on.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")]
AnyPixelSize = Annotated[bool, typer.Option("--any-pixel-size", help="Accept another pixel size than in training.")]
AnyValues = Annotated[bool, typer.Option("--any-values", help="Accept another scale of values than in training.")]
Spacing = Annotated[str | None, typer.Option(metavar="Z,Y,X", help="The voxels' size, such as 50,4,4.")]
Shape = Annotated[str | None, typer.Option(metavar="HxWxC", help="For a file of bare pixels.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace outputs that are already there.")]
ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A file from train or convert.")]
ModelOut = Annotated[Path, typer.Option("--out", "-o", metavar="MODEL", help="The .safetensors file to write.")]
Levels = Annotated[int | None, typer.Option(metavar="N", help="Labels are greys: class = round(N x value / white).")]
Layer = Annotated[str | None, typer.Option(metavar="NAME", help="Stop at this layer, such as 15 or features.3.")]
Scales = Annotated[
    str | None, typer.Option(metavar="LIST", help="Box-averaged scales to join, such as 1,2,4 or 1,1x2x2.")
]
Colour = Annotated[
    str | None,
    typer.Option("--colour", "--color", metavar="rgb|yuv|grey", help="The network's colour space, on values in 0..1."),
]
Recipe = Annotated[
    str | None, typer.Option(metavar="CHANNELS", help="The network's channels, such as YYYUUUVVV or 2,1,0.")
]
Statistic = Annotated[
    list[str] | None, typer.Option(metavar="VALUES|FILE", help="'0.4,0,0' or a Torch7 file. Repeat it for each scale.")
]
_READING = {
    "axes": Annotated[str | None, typer.Option(metavar="LETTERS", help="The stored axes, such as ZYX or TCYX.")],
    "channels": Annotated[str | None, typer.Option(metavar="LIST", help="Read only these, by name or from 0: 0,2.")],
    "level": Annotated[int | None, typer.Option(metavar="N", help="Of a pyramid.  [default: 0, the finest]")],
    "series": Annotated[int | None, typer.Option(metavar="N", help="Read only this series, from 0.")],
    "time": Annotated[int | None, typer.Option(metavar="N", help="Read only this time point, from 0.")],
    "nodata": Annotated[str | None, typer.Option(metavar="VALUE|none", help="The value of missing pixels.")],
    "orientation": Annotated[
        str | None, typer.Option(metavar="stored|upright", help="How labels lie on an image with an EXIF orientation.")
    ],
}


def library(name: str) -> Any:
    """A public name, loaded without the garbage collector, which would walk PyTorch's objects over and over."""
    gc.disable()
    try:
        return getattr(ps, name)
    finally:
        gc.freeze()
        gc.enable()


def reads_images(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that takes `**reading` the options that choose what to read. It gets those that were used."""

    @functools.wraps(command)
    def run(**given: Any) -> None:
        if isinstance(images := given.get("images"), Path) and "source" not in given:
            from patchsweep.formats.readers import check_header

            check_header(images)  # so that a bad file is refused before PyTorch is loaded
        command(**{name: value for name, value in given.items() if name not in _READING or value is not None})

    *own, _ = inspect.signature(command).parameters.values()
    added = (
        inspect.Parameter(name, own[0].KEYWORD_ONLY, default=None, annotation=kind) for name, kind in _READING.items()
    )
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in own} | _READING
    return run


def whole_numbers(option: str, text: str | None) -> Any:
    """A number from "46", and a list from "32x48" or "1,2"."""
    if text is None:
        return None
    try:
        numbers = [int(word) for word in text.lower().replace(",", " ").replace("x", " ").split() or [text]]
    except ValueError:
        raise ArgumentError(f"--{option} {text!r} must be whole numbers, such as 2 or 1,2 or 32x48") from None
    return numbers if len(numbers) > 1 else numbers[0]


def spacing(text: str | None) -> Any:
    """The sizes in "50,4,4" or "0.5x0.1x0.1", which the library checks."""
    return None if text is None else text.lower().replace(",", " ").replace("x", " ").split()


def preprocessing(scales: str | None, colour: str | None, recipe: str | None, mean: Any, std: Any) -> dict[str, Any]:
    """The library's keywords for these options."""
    is_indices = recipe is not None and recipe[:1].isdigit()
    indices = whole_numbers("recipe", recipe) if is_indices else None
    channels = recipe if not is_indices else indices if isinstance(indices, list) else [indices]
    listed = scales and [whole_numbers("scales", scale) for scale in scales.replace(",", " ").split() or [scales]]
    given = {"scales": listed, "colour": colour, "recipe": channels, "mean": mean, "std": std}
    return {name: value for name, value in given.items() if value is not None}
