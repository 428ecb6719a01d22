"""The commands that prepare and show training data."""

from pathlib import Path
from typing import Annotated, Any

import typer

import patchsweep as ps
from patchsweep.cli import options, tables
from patchsweep.cli.options import (
    Axes,
    Ignore,
    Masks,
    Overwrite,
    Scribbles,
    Shape,
    Stack,
)


def pack(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="Class folders or, with --patch, images.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")],
    size: Annotated[str | None, typer.Option(metavar="SIZE", help="Scale and cut each picture to this.")] = None,
    patch: Annotated[str | None, typer.Option(metavar="SIZE", help="Cut random patches of this size.")] = None,
    count: Annotated[int | None, typer.Option(help="How many patches.  [default: 10000]")] = None,
    seed: int = 0,
    split: Annotated[str, typer.Option(metavar="train|test|val", help="What to call the records.")] = "train",
    stack: Stack = False,
    axes: Axes = None,
    overwrite: Overwrite = False,
) -> None:
    """Write records from a folder of class folders, or from random patches of images."""
    from patchsweep.cli import display

    sizes = {"size": options.whole_numbers("size", size), "patch": options.whole_numbers("patch", patch)}
    given: dict[str, Any] = {"count": count, "seed": seed, "split": split, "stack": stack, "axes": axes}
    with display.Bar("Packing") as bar:
        splits = ps.pack(source, out, **sizes, **given, overwrite=overwrite, progress=bar.advance)
    for records in splits.values():
        tables.say(f"{out} has {records}")


def inspect(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="Images with labels, records, or a box data set.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The picture to write.")] = Path("batch.png"),
    split: Annotated[str | None, typer.Option(help="Of records or boxes, such as train.")] = None,
    seed: int = 0,
    scribbles: Scribbles = None,
    masks: Masks = None,
    ignore: Ignore = None,
    patch: Annotated[str, typer.Option(metavar="SIZE", help="For labelled images.")] = "54",
    stack: Stack = False,
    axes: Axes = None,
    shape: Shape = None,
    pad: Annotated[int, typer.Option(help="For records: shift each by up to so many pixels.")] = 0,
    flip: Annotated[bool, typer.Option("--flip", help="For records: mirror half of them.")] = False,
    cutout: Annotated[int, typer.Option(help="For records: zero a square of this side.")] = 0,
    images: Annotated[Path | None, typer.Option(help="For boxes: the images' folder, if it is unusual.")] = None,
    proposals: Annotated[Path | None, typer.Option(help="For boxes: a .npz, .mat or .json file.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw one batch of patches, records or regions, as a network would get it."""
    from patchsweep.learn.inspection import feed_for

    labels = {"scribbles": scribbles, "masks": masks, "ignore": ignore, "stack": stack, "axes": axes}
    patches = labels | {"patch": options.whole_numbers("patch", patch)}
    records = {"shape": options.whole_numbers("shape", shape), "pad": pad, "flip": flip, "cutout": cutout}
    feed, summary = feed_for(source, split, seed, patches, records, {"images": images, "proposals": proposals})
    ps.inspect(feed, out, overwrite)
    tables.say(f"{source} has {summary}")
    tables.say(f"Look at {out}")
