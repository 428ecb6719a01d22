"""The command line: a thin layer over the library, which each command imports only when it runs."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import patchsweep as ps
from patchsweep.cli import tables

app = typer.Typer(
    help="Train on patches, sweep every pixel.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Images = Annotated[Path, typer.Argument(metavar="IMAGES", help="A PNG, JPEG or TIFF file, or a folder of them.")]
Scribbles = Annotated[Path | None, typer.Option(help="Labels where 0 is unlabelled, paired with the images by stem.")]
Masks = Annotated[Path | None, typer.Option(help="Labels where every value is a class, except --ignore.")]
Ignore = Annotated[
    list[str] | None, typer.Option(metavar="VALUE", help="A value or #rrggbb that is no class. Repeatable.")
]
Classes = Annotated[str | None, typer.Option(metavar="NAMES", help="'sky,road' in order of value, or '1=sky,4=road'.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace outputs that are already there.")]


@app.command()
def demo(
    out: Annotated[Path, typer.Argument(metavar="[OUT]", help="The folder to write to.")] = Path("patchsweep-demo"),
    overwrite: Overwrite = False,
) -> None:
    """Scribble on a made-up scene, train, and label a second one."""
    from patchsweep.cli import display

    with display.TrainingDisplay() as observer:
        result = ps.demo(out, overwrite, observer)
    tables.say(f"Second scene: mean IoU {result.score.mean_iou:.3f}, pixel error {result.score.pixel_error:.1%}")
    tables.say(f"Swept at {result.pixels_per_second / 1e6:.1f} million pixels a second")
    tables.say(f"Look at {result.picture}")


@app.command()
def train(
    images: Images,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="MODEL", help="The .safetensors file to write.")],
    scribbles: Scribbles = None,
    masks: Masks = None,
    ignore: Ignore = None,
    classes: Classes = None,
    steps: Annotated[int | None, typer.Option(help="Train for this many steps. Then --seed repeats a run.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Train for this long.  [default: 60]")] = None,
    seed: int = 0,
    backbone: Annotated[str | None, typer.Option(metavar="none", help="'none' is the built-in network.")] = None,
    net: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Makes your own patch network.")] = None,
    patch: Annotated[str | None, typer.Option(metavar="SIZE", help="Its patch, such as 46 or 32x48.")] = None,
    augment: Annotated[str, typer.Option(metavar="all|mirror|none", help="'mirror' suits scenes with an up.")] = "all",
    holdout: Annotated[float, typer.Option(help="The share of the labels that is kept for the score.")] = 0.1,
    overwrite: Overwrite = False,
) -> None:
    """Learn a model from scribbles or masks. Ctrl-C keeps the best model so far."""
    from patchsweep.cli import display

    with display.TrainingDisplay() as observer:
        model = ps.train(
            images,
            scribbles,
            masks=masks,
            ignore=ignore,
            classes=classes,
            steps=steps,
            seconds=seconds,
            seed=seed,
            net=net,
            patch=_parse_patch(patch),
            backbone=backbone,
            augment=augment,
            holdout=holdout,
            out=out,
            overwrite=overwrite,
            observer=observer,
        )
    tables.show_training(model.training)
    tables.say(f"The model is in {out}")


def _parse_patch(text: str | None) -> int | list[int] | None:
    if text is None:
        return None
    try:
        sizes = [int(size) for size in text.lower().replace(",", "x").split("x")]
    except ValueError:
        raise ps.Error(f"--patch {text!r} must be a size such as 46 or 32x48") from None
    return sizes if len(sizes) > 1 else sizes[0]


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A file from train.")],
    images: Images,
    out: Annotated[Path, typer.Option("--out", "-o", help="A folder for a folder; a .png or .tif file for a file.")],
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Also write them, as float TIFFs.")] = False,
    areas: Annotated[bool, typer.Option("--areas", help="Also write a CSV of each class's area.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Label every pixel, and draw an overlay of each image."""
    from patchsweep.cli import display
    from patchsweep.learn.predict import PredictionsFailed

    began = time.perf_counter()
    try:
        with display.Bar("Labelling") as bar:
            report = ps.predict(
                model, images, out, probabilities=probabilities, areas=areas, overwrite=overwrite, progress=bar.advance
            )
    except PredictionsFailed as failure:
        for error in failure.report.failures:
            _complain(error)
        if finished := len(failure.report.written) + len(failure.report.already_there):
            tables.say(f"The other {tables.count(finished, 'image')} went into {out}")
        raise typer.Exit(1) from None
    if report.written:
        work = f"{tables.count(len(report.written), 'image')} ({report.pixels:,} pixels)"
        tables.say(f"Labelled {work} in {time.perf_counter() - began:.1f} s, into {out}")
    if report.already_there:
        tables.say(f"{out} already has the labels of {tables.count(len(report.already_there), 'image')}")


@app.command()
def evaluate(
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS", help="A file or folder from predict.")],
    scribbles: Scribbles = None,
    masks: Masks = None,
    ignore: Ignore = None,
    classes: Classes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Score predictions: IoU per class, pixel error and the confusion matrix."""
    score = ps.evaluate(predictions, scribbles, masks=masks, ignore=ignore, classes=classes).as_dict()
    if as_json:
        print(json.dumps(score))
    else:
        tables.show_score(score)
        tables.show_confusion(score)


def _complain(message: object) -> None:
    printable = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(message))
    print(f"error: {printable}", file=sys.stderr)


def main() -> None:
    try:
        app(prog_name="patchsweep")
    except (ps.Error, OSError) as error:
        _complain(error)
        sys.exit(1)
    except MemoryError as error:
        _complain(f"out of memory: {error}")
        sys.exit(1)
