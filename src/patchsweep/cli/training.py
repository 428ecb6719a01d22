"""The commands that make a model. Each imports the library only when it runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from patchsweep.cli import options, tables
from patchsweep.cli.options import (
    Classes,
    Colour,
    Device,
    Ignore,
    Images,
    Layer,
    Levels,
    Masks,
    Memory,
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


def demo(
    out: Annotated[Path, typer.Argument(metavar="[OUT]", help="The folder to write to.")] = Path("patchsweep-demo"),
    overwrite: Overwrite = False,
) -> None:
    """Scribble on a made-up scene, train, and label a second one."""
    run = options.library("demo")
    from patchsweep.cli import display

    with display.TrainingDisplay() as observer:
        result = run(out, overwrite, observer)
    tables.say(f"Second scene: mean IoU {result.score.mean_iou:.3f}, pixel error {result.score.pixel_error:.1%}")
    tables.say(f"Swept at {result.pixels_per_second / 1e6:.1f} million pixels a second")
    tables.say(f"Look at {result.picture}")


@options.reads_images
def train(
    images: Images,
    out: ModelOut,
    scribbles: Scribbles = None,
    masks: Masks = None,
    ignore: Ignore = None,
    classes: Classes = None,
    levels: Levels = None,
    stack: Stack = False,
    spacing: Spacing = None,
    by_slice: Annotated[bool, typer.Option("--by-slice", help="Learn a 2D model from a volume's slices.")] = False,
    steps: Annotated[int | None, typer.Option(help="Train for this many steps. Then --seed repeats a run.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Train for this long.  [default: 60]")] = None,
    seed: int = 0,
    backbone: Annotated[
        str | None, typer.Option(metavar="NAME|FOLDER|none", help="timm's.  [default: resnet18.a1_in1k]")
    ] = None,
    net: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION|MODEL", help="Your network, or a model to go on from.")
    ] = None,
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
    memory: Memory = None,
    device: Device = None,
    overwrite: Overwrite = False,
    **reading: Any,
) -> None:
    """Learn a model from scribbles or masks. Ctrl-C keeps the best model so far."""
    run = options.library("train")
    from patchsweep.cli import display
    from patchsweep.learn.train import picture_of

    with display.TrainingDisplay() as observer:
        model = run(
            images,
            scribbles,
            masks=masks,
            ignore=ignore,
            classes=classes,
            stack=stack,
            **reading,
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
            memory=memory,
            device=device,
            out=out,
            overwrite=overwrite,
            observer=observer,
        )
    tables.show_training(model.training)
    tables.say(f"The model is in {out}" + f", and a picture of the run in {picture_of(out)}" * picture_of(out).exists())


@options.reads_images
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
    spacing: Spacing = None,
    preview: Annotated[Path | None, typer.Option(help="A .png or .tga file for reconstructions.")] = None,
    device: Device = None,
    overwrite: Overwrite = False,
    **reading: Any,
) -> None:
    """Train an autoencoder, whose encoder can start train. A killed run goes on when run again."""
    run = options.library("pretrain")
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
    data: dict[str, Any] = sizes | {"stack": stack, **reading, "spacing": options.spacing(spacing)}
    with display.TrainingDisplay() as observer:
        model = run(
            source,
            out,
            **budget,
            **method,
            **data,
            preview=preview,
            device=device,
            overwrite=overwrite,
            observer=observer,
        )
    tables.say(f"RMSE {model.training['rmse']:.4f} on {tables.count(model.training['held_out'], 'held-out record')}")
    tables.say(f"The model is in {out}")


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
    model = options.library("convert")(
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
