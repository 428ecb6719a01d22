"""Draw a feed's next batch, to see what a network would be given."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from patchsweep.errors import ArgumentError
from patchsweep.feeds.patches import PatchFeed
from patchsweep.feeds.records import RecordFeed
from patchsweep.feeds.regions import RegionBatch, RegionFeed
from patchsweep.formats import files, writers
from patchsweep.formats.boxes import BoxDataset, NotBoxes
from patchsweep.formats.guard import Guard
from patchsweep.formats.records import Records
from patchsweep.geometry import ceil_div
from patchsweep.learn.previews import displayed, distinct_colours

_NOTE = "batch"
_MOST_SHOWN, _COLUMNS, _CELL, _GAP, _TEXT = 64, 8, 96, 6, 13
_MOST_IMAGES, _BACKGROUND = 8, (150, 150, 150)


def _picture(colours: np.ndarray) -> PIL.Image.Image:
    return PIL.Image.fromarray(np.ascontiguousarray(np.moveaxis(colours, 0, -1)))


def _sheet(pictures: Sequence[PIL.Image.Image], captions: Sequence[str], columns: int) -> np.ndarray:
    """Pictures of one size in rows, each over its caption."""
    width, height = pictures[0].width + _GAP, pictures[0].height + _TEXT + 2 * _GAP
    columns = min(columns, len(pictures))
    sheet = PIL.Image.new("RGB", (columns * width + _GAP, ceil_div(len(pictures), columns) * height + _GAP), "white")
    for number, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        cell = PIL.Image.new("RGB", (width, height), "white")
        cell.paste(picture)
        ImageDraw.Draw(cell).text((0, picture.height + 2), caption, "black", ImageFont.load_default(_TEXT))
        sheet.paste(cell, (_GAP + number % columns * width, _GAP + number // columns * height))
    return np.moveaxis(np.asarray(sheet), -1, 0)


def _small_images(images: np.ndarray, captions: Sequence[str], marks_middle: bool) -> np.ndarray:
    """From (N, C, *S). A volume shows its middle slice."""
    planes = images[:, :, images.shape[2] // 2] if images.ndim == 5 else images
    colours, zoom = displayed(planes[:_MOST_SHOWN].swapaxes(0, 1)), ceil_div(_CELL, max(planes.shape[2:]))
    pictures = [_picture(each.repeat(zoom, 1).repeat(zoom, 2)) for each in colours.swapaxes(0, 1)]
    y, x = (size // 2 * zoom for size in planes.shape[2:])
    for picture in pictures if marks_middle else ():
        ImageDraw.Draw(picture).rectangle((x - 1, y - 1, x + zoom, y + zoom), outline="red")
    return _sheet(pictures, captions[:_MOST_SHOWN], _COLUMNS)


def _regions(feed: RegionFeed, batch: RegionBatch) -> np.ndarray:
    """Background regions are grey. The others, and the thicker true boxes, are in their class's colour."""
    colours, pictures = [_BACKGROUND, *map(tuple, distinct_colours(len(feed.dataset.classes)).T.tolist())], []
    for place, image in enumerate(batch.images[:_MOST_IMAGES].numpy()):
        values = image[feed.order] * feed.std[:, None, None] + feed.mean[:, None, None]
        pictures.append(_picture((values * 255).round().clip(0, 255).astype(np.uint8)))
        draw, own = ImageDraw.Draw(pictures[-1]), batch.rois[:, 0] == place
        for label, box in sorted(zip(batch.labels[own].tolist(), batch.rois[own, 1:].tolist(), strict=True)):
            draw.rectangle(box, outline=colours[label])
        for _, *box, label in batch.boxes[batch.boxes[:, 0] == place].tolist():
            draw.rectangle(box, outline=colours[int(label)], width=3)
            name, font = feed.dataset.classes[int(label) - 1], ImageFont.load_default(_TEXT)
            draw.text((box[0] + 4, box[1] + 3), name, "white", font, stroke_width=1, stroke_fill="black")
    named = zip(batch.items.tolist()[:_MOST_IMAGES], batch.flipped.tolist(), strict=False)
    return _sheet(pictures, [feed.dataset[n].image.name + ", flipped" * flipped for n, flipped in named], 2)


def _sources_of(feed: PatchFeed | RecordFeed | RegionFeed) -> Any:
    if isinstance(feed, RegionFeed):
        images = [item.image for item in feed.dataset]
        return [images, [*{image.parent for image in images}]]
    return feed.records if isinstance(feed, RecordFeed) else feed.paths


def draw_batch(feed: Any, out: files.PathLike | None, overwrite: bool) -> np.ndarray:
    if not isinstance(feed, PatchFeed | RecordFeed | RegionFeed):
        raise ArgumentError(f"feed must be a PatchFeed, a RecordFeed or a RegionFeed, not a {type(feed).__name__}")
    if out is not None:
        writers.check_format(out := Path(out), np.dtype(np.uint8))
        writers.check_picture(out, _NOTE, Guard(overwrite, _sources_of(feed)))
    batch: Any = [tensor.cpu() for tensor in feed.peek()]
    if isinstance(feed, RegionFeed):
        picture = _regions(feed, RegionBatch(*batch))
    else:
        images, labels = (tensor.numpy() for tensor in batch)
        names = feed.classes.names if isinstance(feed, PatchFeed) else (*feed.records.classes, "")
        images = images[:, 0] if isinstance(feed, PatchFeed) and images.ndim > len(feed.patch) + 2 else images
        captions = [names[label] for label in (labels.argmax(1) if labels.ndim == 2 else labels)]
        picture = _small_images(images, captions, isinstance(feed, PatchFeed))
    if out is not None:
        writers.save_picture(Path(out), picture, _NOTE)
    return picture


def feed_for(
    source: Path, split: str | None, seed: int, patches: dict, records: dict, regions: dict
) -> tuple[Any, str]:
    """The feed that a path suits, with that feed's own options, and a line about its data."""
    if patches["scribbles"] or patches["masks"]:
        feed = PatchFeed(source, batch_size=_MOST_SHOWN, seed=seed, **patches)
        return feed, f"{feed.items:,} labelled pixels in {len(feed.classes)} classes"
    try:
        dataset = BoxDataset.open(source, split, images=regions.pop("images"))
        return RegionFeed(dataset, seed=seed, **regions), str(dataset)
    except NotBoxes:
        opened = Records.open(source, split, shape=records.pop("shape"))
        return RecordFeed(opened, _MOST_SHOWN, seed, **records), str(opened)
