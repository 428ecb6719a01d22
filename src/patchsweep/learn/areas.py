"""The table of each class's area in label files."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchsweep.formats import files
from patchsweep.formats.classes import Classes
from patchsweep.formats.guard import Guard
from patchsweep.formats.images import Image
from patchsweep.formats.labels import Labels
from patchsweep.formats.readers import open_images, stored_axes
from patchsweep.formats.readers.choice import Choice

_HEADER = ("image", "class", "value", "pixels", "fraction")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _results_in(path: Path, classes: Classes) -> list[Image]:
    """A .npy file names no axes, so the leading ones count as time, colour and depth."""
    if files.suffix(path) != ".npy":
        return open_images(path)
    count = len(stored_axes(path).shape)
    letters = ("CYX", "CZYX", "TCZYX")[count - 3] if classes.is_colour else "TZYX"[-count:]
    return open_images(path, Choice(letters))


@dataclass(frozen=True)
class AreaTable:
    path: Path
    classes: Classes

    def _content(self, areas: Iterable[tuple[str, Sequence[int]]]) -> bytes:
        """From each image's name and its classes' pixels."""
        table = csv.writer(text := io.StringIO())
        table.writerow(_HEADER)
        for image, own in areas:
            for index, (name, area) in enumerate(zip(self.classes.names, own, strict=True)):
                fraction = f"{area / max(sum(own), 1):.6f}"
                table.writerow([_as_text(image), _as_text(name), self.classes.show_value(index), area, fraction])
        return text.getvalue().encode(errors="replace")

    def is_own(self, sources: Iterable[Path]) -> bool:
        """Whether an earlier run on some of these images wrote the file that is there, and nobody has changed it."""
        try:
            content, count = self.path.read_bytes(), len(self.classes)
            _, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
            areas = [(rows[n][0], [int(row[3]) for row in rows[n : n + count]]) for n in range(0, len(rows), count)]
            is_unchanged = self._content(areas) == content
        except (OSError, ValueError, IndexError, csv.Error):
            return False
        listed = {name for image, _ in areas for name in (image, image.partition(", series")[0].partition(", time")[0])}
        return is_unchanged and any(_as_text(source.name) in listed for source in sources)

    def _counted(self, labelled: Mapping[Path, Path]) -> Iterator[tuple[str, list[int]]]:
        for source, labels in labelled.items():
            for image in _results_in(labels, self.classes):
                counts = Labels.read(image).counts
                name = source.name + image.name.removeprefix(str(labels))
                yield name, [counts.get(value, 0) for value in self.classes.values]

    def write(self, labelled: Mapping[Path, Path], guard: Guard, is_own: bool) -> None:
        """`labelled` has each source's label file."""
        guard.write_bytes(self.path, self._content(self._counted(labelled)), is_by_product=is_own)
