"""The commands that run a model over images, score the result, and export a model."""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import patchsweep as ps
from patchsweep.cli import options, tables
from patchsweep.cli.options import (
    AnyPixelSize,
    AnyValues,
    Classes,
    Device,
    Ignore,
    Images,
    Layer,
    Levels,
    Masks,
    Memory,
    ModelFile,
    Overwrite,
    Precision,
    Scheduler,
    Scribbles,
    Stack,
    Stride,
)


@options.reads_images
def predict(
    model: ModelFile,
    images: Images,
    out: Annotated[
        Path, typer.Option("--out", "-o", help="A folder, or for a file a .png, .tif, .ome.tif, .ome.zarr or .nii.gz.")
    ],
    stack: Stack = False,
    where: Annotated[Path | None, typer.Option(metavar="tissue|MASKS", help="Label only there.")] = None,
    stride: Stride = "1",
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Also write them, as floats.")] = False,
    uncertainty: Annotated[bool, typer.Option("--uncertainty", help="Also show where to scribble next.")] = False,
    areas: Annotated[bool, typer.Option("--areas", help="Also write a CSV of each class's area.")] = False,
    any_pixel_size: AnyPixelSize = False,
    any_values: AnyValues = False,
    memory: Memory = None,
    device: Device = None,
    precision: Precision = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
    **reading: Any,
) -> None:
    """Label every pixel, and draw an overlay of each image."""
    wanted: dict[str, Any] = {"where": where, "probabilities": probabilities, "uncertainty": uncertainty}
    wanted |= {"areas": areas, "overwrite": overwrite, "any_values": any_values}
    sweep: dict[str, Any] = {"stride": options.whole_numbers("stride", stride), "memory": memory, "client": scheduler}
    sweep |= {"device": device, "precision": precision}
    work = functools.partial(
        options.library("predict"), **wanted, **sweep, **reading, stack=stack, any_pixel_size=any_pixel_size
    )
    _over_images(work, model, images, out, "Labelled", "labels")


@options.reads_images
def features(
    model: ModelFile,
    images: Images,
    out: Annotated[Path, typer.Option("--out", "-o", help="A folder for a folder; a .zarr group for a file.")],
    where: Annotated[Path | None, typer.Option(metavar="LABELS", help="Only where these are not 0.")] = None,
    levels: Levels = None,
    ignore: Ignore = None,
    stack: Stack = False,
    layer: Layer = None,
    stride: Stride = "1",
    inside: Annotated[bool, typer.Option("--inside", help="Leave out pixels whose patch crosses the border.")] = False,
    preprocessed: Annotated[bool, typer.Option("--preprocessed", help="Also store the network's input.")] = False,
    any_pixel_size: AnyPixelSize = False,
    any_values: AnyValues = False,
    memory: Memory = None,
    device: Device = None,
    precision: Precision = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
    **reading: Any,
) -> None:
    """Write each image's features to a Zarr group, and draw them."""
    labels: dict[str, Any] = {"where": where, "levels": levels, "ignore": ignore, "inside": inside}
    sweep: dict[str, Any] = {"layer": layer, "stride": options.whole_numbers("stride", stride), "memory": memory}
    sweep |= {"client": scheduler, "device": device, "precision": precision}
    sweep |= {"any_pixel_size": any_pixel_size, "any_values": any_values}
    work = functools.partial(
        options.library("features"),
        **labels,
        **sweep,
        stack=stack,
        **reading,
        preprocessed=preprocessed,
        overwrite=overwrite,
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
            tables.complain(error)
        if finished := len(failure.report.written) + len(failure.report.already_there):
            tables.say(f"The other {tables.count(finished, 'image')} went into {out}")
        raise typer.Exit(1) from None
    for path in report.restarted:
        tables.say(f"The unfinished run on {path} had another model, input or options, so it was started again")
    if report.resumed:
        tables.say(f"Went on from an unfinished run, which had done {tables.count(report.resumed, 'pixel')}")
    if report.written:
        done = f"{tables.count(len(report.written), 'image')} ({tables.count(report.pixels, 'pixel')})"
        tables.say(f"{verb} {done} in {time.perf_counter() - began:.1f} s, into {out}")
    if report.already_there:
        tables.say(f"{out} already has the {what} of {tables.count(len(report.already_there), 'image')}")
    if report.unlabelled:
        passed = tables.count(len(report.unlabelled), "image")
        tables.say(f"Passed over {passed} with no label file, starting with {report.unlabelled[0].name}")


@options.reads_images
def evaluate(
    predictions: Annotated[Path, typer.Argument(metavar="PREDICTIONS", help="A file or folder from predict.")],
    scribbles: Scribbles = None,
    masks: Masks = None,
    ignore: Ignore = None,
    classes: Classes = None,
    levels: Levels = None,
    stack: Stack = False,
    memory: Memory = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False,
    **reading: Any,
) -> None:
    """Score predictions: IoU per class, pixel error and the confusion matrix."""
    labels: dict[str, Any] = {"masks": masks, "ignore": ignore, "classes": classes, "levels": levels}
    score = ps.evaluate(predictions, scribbles, **labels, stack=stack, memory=memory, **reading).as_dict()
    if as_json:
        print(json.dumps(score))
    else:
        tables.show_score(score)
        tables.show_confusion(score)


def export(
    model: ModelFile,
    out: Annotated[Path, typer.Option("--out", "-o", help="The .onnx file to write.")],
    features: Annotated[bool, typer.Option("--features", help="Give features, even if there are classes.")] = False,
    layer: Layer = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the dense model as ONNX, preprocessing included, and check it on ONNX Runtime."""
    result = options.library("export")(model, out, features=features, layer=layer, overwrite=overwrite)
    tables.say(f"{out} takes {result.takes}, and gives {' and '.join(result.outputs)}")
    tables.say(f"On ONNX Runtime it differs from patchsweep by {result.error:.0e} of the largest value")
