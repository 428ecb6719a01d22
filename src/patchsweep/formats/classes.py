"""The classes of a task, and how their indices map to and from the user's own values or colours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats.label_checks import check_canvas, check_edges, check_palettes
from patchsweep.formats.labels import MOST_CLASSES, Labels, pack_colours, show_code, total_counts, unpack_colours
from patchsweep.formats.names import is_name

Value = int | str | tuple[int, int, int]
Names = str | Sequence[str] | Mapping[Any, str] | None


def parse_code(value: Value, is_colour: bool) -> int:
    """A whole number, "#rrggbb" or (r, g, b) as a code. Among colours, a number is that grey."""
    text = "#" + "".join(f"{part:02x}" for part in value) if isinstance(value, tuple) else str(value).strip()
    if re.fullmatch(r"-?[0-9]{1,18}", text) and (not is_colour or 0 <= int(text) <= 255):
        return int(text) * (0x010101 if is_colour else 1)
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text) and is_colour:
        return int(text[1:], 16)
    wanted = "a colour such as #ff0000" if is_colour else "a whole number"
    raise ArgumentError(f"{value!r} is not a value of these labels; {wanted} is needed")


def ignored_values(ignore: Value | list[Value] | None) -> list[Value]:
    return [] if ignore is None else ignore if isinstance(ignore, list) else [ignore]


def unlabelled_codes(labels: Sequence[Labels], are_scribbles: bool, ignore: Value | list[Value] | None) -> list[int]:
    """The codes that are no class in labels of one coding."""
    shapes = next((each.image for each in labels if each.image.has_class_zero), None)
    if shapes and (other := next((each.image for each in labels if not each.image.has_class_zero), None)):
        raise FileError(f"{shapes.name}: has the class 0, which {other.name} can't hold; number the classes from 1")
    ignored = [parse_code(value, labels[0].is_colour) for value in ignored_values(ignore)]
    return [0] * (are_scribbles and not shapes) + ignored + [code for each in labels for code in each.nodata]


def parse_names(names: Names, is_colour: bool) -> list[str] | dict[int, str]:
    """Names in the order of their values ("a,b"), or by value ("1=a,2=b")."""
    if isinstance(names, str):
        entries = [entry.strip() for entry in names.split(",")]
        if not all("=" in entry for entry in entries):
            if any("=" in entry for entry in entries):
                raise ArgumentError(f"classes={names!r} must give a value for every name, or for none")
            return parse_names(entries, is_colour)
        pairs: list[Any] = [entry.split("=", 1) for entry in entries]
    else:
        pairs = [*(names.items() if isinstance(names, Mapping) else enumerate(names or []))]
    texts = [str(text).strip() for _, text in pairs]
    by_value = isinstance(names, str | Mapping)
    codes = [parse_code(value, is_colour) if by_value else value for value, _ in pairs]
    if not all(map(is_name, texts)) or not len(set(texts)) == len(set(codes)) == len(pairs):
        raise ArgumentError(f"classes={names!r} has an empty, unprintable or repeated entry")
    return dict(zip(codes, texts, strict=True)) if by_value else texts


@dataclass(frozen=True)
class Classes:
    """Class `i` has `values[i]` and `names[i]`. `unlabelled` is a value that no class has."""

    values: tuple[int, ...]
    names: tuple[str, ...]
    unlabelled: int
    is_colour: bool = False  # the values are 0xRRGGBB
    dtype: str = "uint8"
    palette: tuple[int, ...] | None = None  # 0xRRGGBB for each index, if the labels had a palette

    @classmethod
    def find(cls, labels: Sequence[Labels], are_scribbles: bool, ignore: Any = None, names: Names = None) -> Self:
        """The classes that occur in labels of one coding."""
        is_colour, unlabelled = labels[0].is_colour, unlabelled_codes(labels, are_scribbles, ignore)
        values = [code for code in total_counts(labels) if code not in unlabelled]
        given = parse_names(names, is_colour)
        check_palettes(labels)
        if isinstance(given, dict):
            for each in labels:
                if unknown := [code for code in each.counts if code not in given and code not in unlabelled]:
                    raise FileError(f"{each.locate(unknown[0])} is not among --classes, nor ignored")
        else:
            check_edges(labels, unlabelled)
            for each in labels if are_scribbles else ():
                check_canvas(each, unlabelled)
        if not 0 < len(values) <= MOST_CLASSES:
            holder = max(labels, key=lambda each: len(each.counts)).image.name
            raise FileError(f"{holder}: the labels hold {len(values)} classes, but 1 to {MOST_CLASSES} are needed")
        shown = [show_code(value, is_colour) for value in values]
        if isinstance(given, list) and len(given) not in (0, len(values)):
            raise ArgumentError(f"classes has {len(given)} names, but the labels hold the values {', '.join(shown)}")
        texts = (
            [given[value] for value in values] if isinstance(given, dict) else given or _named(labels, values, shown)
        )
        if is_colour:
            return cls(tuple(values), tuple(texts), _spare(values, unlabelled, 0xFFFFFF), True)
        # The narrowest type, so that labels saved as int64 or float still come back as a PNG.
        held = {code for each in labels for code in each.counts if code not in each.nodata}
        unlabelled = [code for code in unlabelled if 0 <= code <= 255 or code in held]
        stored = np.result_type(*(each.codes.dtype for each in labels))
        extremes = (np.min_scalar_type(code) for code in (values[0], values[-1], len(values), *unlabelled[:1]))
        dtype = np.result_type(*extremes, stored if stored == np.uint16 else np.uint8)
        return cls(
            tuple(values),
            tuple(texts),
            _spare(values, unlabelled, int(np.iinfo(dtype).max)),
            dtype=dtype.name,
            palette=_palette(labels) if dtype.kind == "u" and dtype.itemsize <= 2 else None,
        )

    def named_like(self, other: "Classes") -> Self:
        """Classes with no name take the one that their value has there."""
        known = dict(zip(other.values, other.names, strict=True)) if other.is_colour == self.is_colour else {}
        pairs = enumerate(zip(self.values, self.names, strict=True))
        names = tuple(known.get(value, name) if name == self.show_value(n) else name for n, (value, name) in pairs)
        return replace(self, names=names) if len({*names}) == len(names) else self

    def as_levels(self, levels: int) -> Self:
        """Classes that were read as levels, with each value as the 8-bit grey that reads as it."""
        greys = [round(value * 255 / levels) for value in self.values]
        spare = _spare(greys, [round(self.unlabelled * 255 / levels)] * (self.unlabelled <= levels), 255)
        return replace(self, values=tuple(greys), unlabelled=spare, dtype="uint8")

    def __len__(self) -> int:
        return len(self.values)

    def show_value(self, index: int) -> str:
        return show_code(self.values[index], self.is_colour)

    def indices(self, codes: np.ndarray) -> np.ndarray:
        """The class of each code, as int16, and -1 for any other code."""
        if codes.dtype in (np.uint8, np.uint16):
            table = self.indices(np.arange(256**codes.itemsize))
            return table[codes] if codes.any() else np.full(codes.shape, table[0])
        values = np.array(self.values)
        found = np.searchsorted(values, codes).clip(max=len(values) - 1).astype(np.int16)
        return np.where(values[found] == codes, found, np.int16(-1))

    def encode(self, indices: np.ndarray) -> np.ndarray:
        """Class indices, or -1, as the user's own values (*S) or colours (3, *S)."""
        table = np.array([*self.values, self.unlabelled])
        return unpack_colours(table)[:, indices] if self.is_colour else table.astype(self.dtype)[indices]

    def palette_colours(self) -> np.ndarray | None:
        return None if self.palette is None else unpack_colours(np.array(self.palette)).T


def _spare(values: Sequence[int], unlabelled: Sequence[int], highest: int) -> int:
    return next(code for code in (*unlabelled, 0, *range(highest, highest - len(values) - 1, -1)) if code not in values)


def _named(labels: Sequence[Labels], values: Sequence[int], shown: Sequence[str]) -> Sequence[str]:
    """The names that the files give these values, if those tell them apart."""
    known = {value: name for each in labels for value, name in each.image.class_names.items() if is_name(name)}
    names = [known.get(value) or text for value, text in zip(values, shown, strict=True)]
    return names if len({*names}) == len(names) else shown


def _palette(labels: Sequence[Labels]) -> tuple[int, ...] | None:
    """Each index in the colour that it has where it is used."""
    palettes = [(each, pack_colours(each.image.palette.T)) for each in labels if each.image.palette is not None]
    if not palettes:
        given = {value: colour for each in labels for value, colour in each.image.class_colours.items()}
        is_whole = given and all(0 <= v <= 255 and (v in given or not v) for each in labels for v in each.counts)
        return tuple(given.get(index, 0) for index in range(256)) if is_whole else None
    merged = dict(enumerate(palettes[0][1].tolist()))
    for each, colours in palettes:
        merged |= {index: int(colours[index]) for index in each.counts if index < len(colours)}
    return tuple(merged.get(index, 0) for index in range(max(*merged, 255) + 1))
