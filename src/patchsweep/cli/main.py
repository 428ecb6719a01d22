"""The command line: a thin layer over the library, which each command imports only when it runs."""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import patchsweep as ps
from patchsweep.cli import options, tables
from patchsweep.cli.options import (
    Axes,
    Classes,
    Colour,
    Ignore,
    Images,
    Layer,
    Levels,
    Masks,
    ModelFile,
    ModelOut,
    Overwrite,
    Recipe,
    Scales,
    Scribbles,
    Shape,
    Spacing,
    Stack,
    Statistic,
)

app = typer.Typer(
    help="Train on patches, sweep every pixel.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # plain help starts sooner
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    out: ModelOut,
    scribbles: Scribbles = None,
    masks: Masks = None,
    ignore: Ignore = None,
    classes: Classes = None,
    levels: Levels = None,
    stack: Stack = False,
    axes: Axes = None,
    spacing: Spacing = None,
    by_slice: Annotated[bool, typer.Option("--by-slice", help="Learn a 2D model from a volume's slices.")] = False,
    steps: Annotated[int | None, typer.Option(help="Train for this many steps. Then --seed repeats a run.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Train for this long.  [default: 60]")] = None,
    seed: int = 0,
    backbone: Annotated[str | None, typer.Option(metavar="none", help="'none' is the built-in network.")] = None,
    net: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION|MODEL", help="Your network, or a start.")] = None,
    patch: Annotated[str | None, typer.Option(metavar="SIZE", help="Its patch, such as 46 or 5x48x48.")] = None,
    freeze: Annotated[bool, typer.Option("--freeze", help="Keep --net, and fit an MLP to its features.")] = False,
    layer: Layer = None,
    scales: Scales = None,
    colour: Colour = None,
    recipe: Recipe = None,
    mean: Statistic = None,
    std: Statistic = None,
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
            stack=stack,
            axes=axes,
            spacing=options.spacing(spacing),
            by_slice=by_slice,
            steps=steps,
            seconds=seconds,
            seed=seed,
            net=net,
            patch=options.whole_numbers("patch", patch),
            freeze=freeze,
            layer=layer,
            levels=levels,
            **options.preprocessing(scales, colour, recipe, mean, std),
            backbone=backbone,
            augment=augment,
            holdout=holdout,
            out=out,
            overwrite=overwrite,
            observer=observer,
        )
    tables.show_training(model.training)
    tables.say(f"The model is in {out}")


@app.command()
def predict(
    model: ModelFile,
    images: Images,
    out: Annotated[Path, typer.Option("--out", "-o", help="A folder for a folder; a .png or .tif file for a file.")],
    stack: Stack = False,
    axes: Axes = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Also write them, as float TIFFs.")] = False,
    areas: Annotated[bool, typer.Option("--areas", help="Also write a CSV of each class's area.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Label every pixel, and draw an overlay of each image."""
    work = functools.partial(
        ps.predict, stack=stack, axes=axes, probabilities=probabilities, areas=areas, overwrite=overwrite
    )
    _over_images(work, model, images, out, "Labelled", "labels")


@app.command()
def features(
    model: ModelFile,
    images: Images,
    out: Annotated[Path, typer.Option("--out", "-o", help="A folder for a folder; a .zarr group for a file.")],
    where: Annotated[Path | None, typer.Option(metavar="LABELS", help="Only where these are not 0.")] = None,
    levels: Levels = None,
    ignore: Ignore = None,
    stack: Stack = False,
    axes: Axes = None,
    layer: Layer = None,
    stride: Annotated[str, typer.Option(metavar="N", help="Keep the pixels 0, N, 2N and so on.")] = "1",
    inside: Annotated[bool, typer.Option("--inside", help="Leave out pixels whose patch crosses the border.")] = False,
    preprocessed: Annotated[bool, typer.Option("--preprocessed", help="Also store the network's input.")] = False,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 2GB.  [default: 4GB]")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each image's features to a Zarr group, and draw them."""
    labels: dict[str, Any] = {"where": where, "levels": levels, "ignore": ignore, "inside": inside}
    sweep: dict[str, Any] = {"layer": layer, "stride": options.whole_numbers("stride", stride), "memory": memory}
    work = functools.partial(
        ps.features, **labels, **sweep, stack=stack, axes=axes, preprocessed=preprocessed, overwrite=overwrite
    )
    _over_images(work, model, images, out, "Computed the features of", "features")


def _over_images(work: Callable[..., Any], model_file: Path, images: Path, out: Path, verb: str, what: str) -> None:
    from patchsweep.cli import display
    from patchsweep.learn.runs import SomeFailed

    began, model = time.perf_counter(), ps.Model.load(model_file)
    try:
        with display.Bar(f"Computing {what}") as bar:
            if model.unshared:
                bar.unshared(model.unshared)
            report = work(model, images, out, progress=bar.advance)
    except SomeFailed as failure:
        for error in failure.report.failures:
            _complain(error)
        if finished := len(failure.report.written) + len(failure.report.already_there):
            tables.say(f"The other {tables.count(finished, 'image')} went into {out}")
        raise typer.Exit(1) from None
    if report.written:
        done = f"{tables.count(len(report.written), 'image')} ({tables.count(report.pixels, 'pixel')})"
        tables.say(f"{verb} {done} in {time.perf_counter() - began:.1f} s, into {out}")
    if report.already_there:
        tables.say(f"{out} already has the {what} of {tables.count(len(report.already_there), 'image')}")
    if report.unlabelled:
        passed = tables.count(len(report.unlabelled), "image")
        tables.say(f"Passed over {passed} with no label file, starting with {report.unlabelled[0].name}")


@app.command()
def convert(
    source: Annotated[str, typer.Argument(metavar="NETWORK", help="A Torch7 file, or MODULE:FUNCTION.")],
    out: ModelOut,
    patch: Annotated[str | None, typer.Option(metavar="SIZE", help="The patch, such as 100 or 32x48.")] = None,
    scales: Scales = None,
    colour: Colour = None,
    recipe: Recipe = None,
    mean: Statistic = None,
    std: Statistic = None,
    fit: Annotated[Path | None, typer.Option(metavar="IMAGES", help="Measure --mean and --std on these.")] = None,
    peak: Annotated[float | None, typer.Option(help="The stored value that becomes 1.  [default: white]")] = None,
    branch: Annotated[
        str | None, typer.Option(metavar="N", help="Of a ParallelTable, from 1; or 1,2 by scale.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="LAYERS", help="Leave these out: 2,6 or a class name.")
    ] = None,
    layer: Layer = None,
    classes: Annotated[str | None, typer.Option(metavar="NAMES", help="Name the outputs, for predict.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a model from a Torch7 or PyTorch patch network."""
    model = ps.convert(
        source,
        options.whole_numbers("patch", patch),
        out,
        **options.preprocessing(scales, colour, recipe, mean, std),
        fit=fit,
        peak=peak,
        branch=options.whole_numbers("branch", branch),
        skip=skip or (),
        layer=layer,
        classes=classes,
        overwrite=overwrite,
    )
    tables.show_model(model)
    tables.say(f"The model is in {out}")


@app.command()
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


@app.command()
def pretrain(
    source: Annotated[Path, typer.Argument(metavar="RECORDS|IMAGES", help="Records, or images to cut patches from.")],
    out: ModelOut,
    steps: Annotated[int | None, typer.Option(help="Train for this many steps.  [default: 2000]")] = None,
    seconds: Annotated[float | None, typer.Option(help="Train for this long.")] = None,
    block: Annotated[int, typer.Option(help="The steps between checkpoints and previews.")] = 250,
    batch_size: int = 32,
    seed: int = 0,
    border: Annotated[int, typer.Option(help="Leave so many pixels on each side out of the loss.")] = 0,
    layerwise: Annotated[bool, typer.Option("--layerwise", help="Train one stage at a time.")] = False,
    net: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your own (encoder, decoder).")] = None,
    code: Annotated[int | None, typer.Option(help="The channels of the built-in network's code.")] = None,
    flip: Annotated[bool, typer.Option(help="Mirror half of the records.")] = True,
    patch: Annotated[str | None, typer.Option(metavar="SIZE", help="For images.  [default: 32]")] = None,
    shape: Shape = None,
    stack: Stack = False,
    axes: Axes = None,
    spacing: Spacing = None,
    preview: Annotated[Path | None, typer.Option(help="A .png or .tga file for reconstructions.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Train an autoencoder, whose encoder can start train. A killed run goes on when run again."""
    from patchsweep.cli import display

    budget: dict[str, Any] = {
        "steps": steps,
        "seconds": seconds,
        "block": block,
        "batch_size": batch_size,
        "seed": seed,
    }
    method: dict[str, Any] = {"border": border, "layerwise": layerwise, "net": net, "code": code, "flip": flip}
    sizes = {"patch": options.whole_numbers("patch", patch), "shape": options.whole_numbers("shape", shape)}
    data: dict[str, Any] = sizes | {"stack": stack, "axes": axes, "spacing": options.spacing(spacing)}
    with display.TrainingDisplay() as observer:
        model = ps.pretrain(
            source, out, **budget, **method, **data, preview=preview, overwrite=overwrite, observer=observer
        )
    tables.say(f"RMSE {model.training['rmse']:.4f} on {tables.count(model.training['held_out'], 'held-out record')}")
    tables.say(f"The model is in {out}")


@app.command()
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


@app.command()
def evaluate(
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS", help="A file or folder from predict.")],
    scribbles: Scribbles = None,
    masks: Masks = None,
    ignore: Ignore = None,
    classes: Classes = None,
    levels: Levels = None,
    stack: Stack = False,
    axes: Axes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Score predictions: IoU per class, pixel error and the confusion matrix."""
    labels: dict[str, Any] = {"masks": masks, "ignore": ignore, "classes": classes, "levels": levels}
    score = ps.evaluate(predictions, scribbles, **labels, stack=stack, axes=axes).as_dict()
    if as_json:
        print(json.dumps(score))
    else:
        tables.show_score(score)
        tables.show_confusion(score)


def _complain(message: object) -> None:
    printable = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(message))
    print(f"error: {printable}", file=sys.stderr)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names may be in any script
    try:
        app(prog_name="patchsweep")
    except (ps.Error, OSError) as error:
        _complain(error)
        sys.exit(1)
    except MemoryError as error:
        _complain(f"out of memory: {error}")
        sys.exit(1)
