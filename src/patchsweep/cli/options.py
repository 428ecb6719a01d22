"""The arguments that several commands share, and how their text is read."""

from pathlib import Path
from typing import Annotated, Any

import typer

from patchsweep.errors import ArgumentError

Images = Annotated[Path, typer.Argument(metavar="IMAGES", help="A PNG, JPEG or TIFF file, or a folder of them.")]
Scribbles = Annotated[Path | None, typer.Option(help="Labels where 0 is unlabelled, paired with the images by stem.")]
Masks = Annotated[Path | None, typer.Option(help="Labels where every value is a class, except --ignore.")]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="VALUE", help="A value or #rrggbb that is no class. Repeatable.")
]
Classes = Annotated[str | None, typer.Option(metavar="NAMES", help="'sky,road' in order of value, or '1=sky,4=road'.")]
Stack = Annotated[bool, typer.Option("--stack", help="A folder holds the slices of one volume.")]
Axes = Annotated[str | None, typer.Option(metavar="LETTERS", help="A TIFF's stored axes, such as ZYX or CYX.")]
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
