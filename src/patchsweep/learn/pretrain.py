"""Pretrain an autoencoder on records or unlabelled images, in blocks of steps that a killed run resumes from."""

import contextlib
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from patchsweep import devices
from patchsweep.errors import ArgumentError, Error, FileError, LayerError, whole_number
from patchsweep.feeds.records import RecordFeed
from patchsweep.formats import atomic, files, writers
from patchsweep.formats.guard import Guard
from patchsweep.formats.labelled import ValueRange
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.formats.records import Records, prepared
from patchsweep.geometry import Region, show_shape
from patchsweep.graph import storage
from patchsweep.graph.capture import capture_image
from patchsweep.graph.operators import CHANNELS_LAST
from patchsweep.graph.sources import snapshot
from patchsweep.graph.table import Graph
from patchsweep.learn import checkpoint, model_file
from patchsweep.learn.autoencoders import Autoencoder, Own, Standard
from patchsweep.learn.fit import check_budget
from patchsweep.learn.isolation import own_randomness, training_on
from patchsweep.learn.model import Model, earlier_run
from patchsweep.learn.networks import capture_for_model, source_files
from patchsweep.learn.pretrain_loop import Run
from patchsweep.learn.progress import Observer
from patchsweep.learn.reconstruction import Phase, known, measure, phases_of
from patchsweep.learn.unlabelled import files_read, split_records
from patchsweep.preprocess import Preprocess, type_peak

DEFAULT_STEPS = 2000
_NOTE = "reconstruction"
_BATCHES_MEASURED = 16  # after each block; the last measure takes all


def pretrain(
    records: Any,
    out: files.PathLike | None = None,
    *,
    held_out: Records | None = None,
    net: Any = None,
    code: int | None = None,
    border: int = 0,
    layerwise: bool = False,
    steps: int | None = None,
    seconds: float | None = None,
    block: int = 250,
    batch_size: int = 32,
    seed: int = 0,
    flip: bool = True,
    patch: Any = None,
    stack: bool = False,
    shape: Any = None,
    spacing: Any = None,
    preview: files.PathLike | None = None,
    overwrite: bool = False,
    device: Any = None,
    observer: Observer | None = None,
    **reading: Unpack[Reading],
) -> Model:
    """Train an autoencoder, and return a model of its encoder, from which `train(net=model)` can start.

    `model.training["rmse"]` is the error over the interior of the held-out records, with integers scaled to 0..1.

    Args:
        records: `Records`, their path or their array; or images, as a path or a list, to cut into `patch`es.
        out: the model file. After each `block` of steps `<out>.checkpoint` is saved, and the same call resumes from it.
        held_out: by default the val or test split of the same files, or else a tenth of the records or images.
        net: (encoder, decoder), a module that has those, a function of the channels, or "module:function".
        code: the channels of the built-in network's code. By default it has a twelfth of a record's values.
        border: leave so many pixels on each side out of the loss.
        layerwise: train one stage at a time to reconstruct the frozen stage before it.
        steps: the budget, by default 2,000. Or `seconds`, with which a run does not repeat exactly.
        stack, spacing, device, reading: as in `train`. `shape` is as in `Records.open`.
        preview: a .png or .tga file for inputs beside reconstructions. By default in `previews/` beside `out`.

    >>> images = torch.rand(20, 1, 1, 1).expand(20, 1, 8, 8).numpy()
    >>> pretrain(Records.from_arrays(images), steps=60, batch_size=9).training["rmse"] < 0.1
    True
    """
    check_budget(steps, seconds, seed)
    picked = devices.pick(device)
    steps, observer = steps or (None if seconds else DEFAULT_STEPS), observer or Observer()
    border, block = whole_number("border", border, 0), whole_number("block", block)
    if code is not None and (net is not None or whole_number("code", code) > 4096):
        raise ArgumentError("code sets the built-in network's channels, up to 4,096")
    guard = Guard(overwrite, files_read(records, stack), held_out, source_files(net))
    out, preview = _checked_outputs(out, preview, guard)
    training, held, spacing, described = split_records(
        records, held_out, patch, stack, Choice(**reading), shape, spacing, seed
    )
    channels, *size = training.shape
    if 2 * border >= min(size):
        raise ArgumentError(f"border={border} leaves nothing of records of {show_shape(size)}")
    if net is not None and training.dtype.kind == "u":  # its decoder may well end in a sigmoid
        found = Preprocess([0] * channels, [1] * channels, peak=type_peak(training.dtype))
    else:
        found = prepared.measure(training.chunks(), None, type_peak(training.dtype))
    options: dict[str, Any] = {"mean": found.mean, "std": found.std, "channels_last": True, "device": picked}
    feed = RecordFeed(training, batch_size, seed, flip=flip, **options)
    held_feed = RecordFeed(held, 2 * batch_size, train=False, **options)
    with training_on(picked, seed):
        with own_randomness():
            autoencoder = Standard(channels, spacing, code) if net is None else Own(net, channels)
        autoencoder.to(memory_format=CHANNELS_LAST[len(size)])
        phases = phases_of(
            autoencoder, layerwise, Region.of([side - 2 * border for side in size], [border] * len(size))
        )
        code_size = _try_out(phases, feed.peek()[0].cpu())
        # This refuses now what a model file can't hold.
        initial = _model_of(_encoder_graph(autoencoder, training), training, found)
        settings = border, layerwise, steps, seconds, batch_size, seed, flip, initial.checksum, code_size
        weights = model_file.checksum(
            {}, {name: value.contiguous() for name, value in autoencoder.state_dict().items()}
        )
        pixels = [prepared.digest(each.chunks()) for each in (training, held)]
        name = hashlib.sha256(repr((settings, weights, pixels)).encode()).hexdigest()
        if out and (finished := earlier_run(out, name, guard)):
            checkpoint.remove_if_of(_checkpoint_of(out), name)
            observer.skip()
            return finished.to(device)
        autoencoder.to(picked)
        run = Run(name, phases, feed, out and _checkpoint_of(out), overwrite)
        observer.pretraining(training, held, code_size, run.step)
        for status in run.go(steps, seconds):
            if status.step % block == 0 or status.done == 1:
                rmse, picture = measure(run.phase, held_feed, None if status.done == 1 else _BATCHES_MEASURED)
                if preview:
                    writers.save_picture(preview, picture, _NOTE)
                if status.done < 1:
                    run.save()
                observer.block(status.step, str(run.phase), rmse)
            observer.update(status)
        model = replace(initial, graphs=(_encoder_graph(autoencoder.cpu(), training),), device=device)
        model = _with_reconstruction(model, autoencoder, training)
    record = {"steps": run.step, "rmse": rmse, "border": border, "code_size": code_size, "held_out": len(held)}
    model = replace(
        model, training=record | described | {"run": name} | ({"spacing": [*spacing]} if len(size) == 3 else {})
    )
    if out and run.path:
        model.save(out, overwrite)
        run.path.unlink(missing_ok=True)
    return model


def _checkpoint_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")


def _checked_outputs(out: Any, preview: Any, guard: Guard) -> tuple[Path | None, Path | None]:
    if out is not None:
        guard.check_place(out := Path(out))
        guard.check_place(_checkpoint_of(out))
        atomic.clear_leftovers(_checkpoint_of(out))
        preview = preview or out.parent / "previews" / f"{out.stem}.reconstruction.png"
    if preview is not None:
        if (preview := Path(preview)).suffix.lower() not in (".png", ".tga") or preview == out:
            raise FileError(f"{preview}: a preview needs a name of its own that ends in .png or .tga")
        writers.check_picture(preview, _NOTE, guard)
    return out, preview


@torch.no_grad()
def _try_out(phases: list[tuple[float, Phase]], images: Tensor) -> int:
    """Run every phase once, so that none fails after minutes of work, and return the size of one record's code."""
    net = phases[0][1].net.eval()
    try:
        for _, phase in phases:
            phase.loss(known(images))
            phase.interiors(images)
        return net.code(images)[0].numel()
    except Error:
        raise
    except Exception as error:  # the user's own code may raise anything
        raise LayerError(f"net does not run on records of {show_shape(images.shape[1:])}: {error}") from None


def _encoder_graph(autoencoder: Autoencoder, records: Records) -> Graph:
    encoder, patch = autoencoder.patch_network(records.shape[1:])
    return capture_for_model(encoder, records.shape[0], patch)[1]


def _model_of(graph: Graph, records: Records, found: Preprocess) -> Model:
    is_rgb = records.shape[0] == 3 and records.dtype.kind == "u"  # then the model takes grey images too
    preprocess = replace(found, colour="rgb" if is_rgb else None, fill=True)
    return Model((graph,), preprocess, ((1,) * len(graph.patch),), value_range=ValueRange.of(records[:1000][0]))


def _with_reconstruction(model: Model, autoencoder: Autoencoder, records: Records) -> Model:
    with contextlib.suppress(Error, ValueError):  # the encoder is of use whatever the decoder holds
        graph = snapshot(capture_image(autoencoder, records.shape[0], records.shape[1:]), autoencoder)
        storage.check(graph, gives_a_map=True)
        return replace(model, autoencoder=graph)
    return model
