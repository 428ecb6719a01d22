"""Match an image's channels to those of another by their names."""

import re
from collections.abc import Sequence

from patchsweep.errors import FileError
from patchsweep.formats.images import Image
from patchsweep.formats.names import plain
from patchsweep.formats.readers.choice import with_channels_at

_NUMBERED = re.compile(r"(?:ch|channel|c|band|b|w)?[ :_#-]*(?:0:)?0*([0-9]+)")


def _folded(names: Sequence[str]) -> list[str]:
    return [plain(name).casefold() for name in names]


def usable_names(image: Image) -> tuple[str, ...]:
    """The channels' names, if they tell them apart."""
    folded = _folded(image.channel_names)
    return image.channel_names if all(folded) and len({*folded}) == len(folded) else ()


def _are_only_numbers(names: Sequence[str]) -> bool:
    """Such as "Channel 1" and "Channel 2", which a program makes up where it knows no names."""
    numbers = [found and int(found[1]) for found in map(_NUMBERED.fullmatch, _folded(names))]
    return numbers in ([*range(len(names))], [*range(1, len(names) + 1)])


def matched_by_name(image: Image, wanted: Sequence[str], other: str) -> Image | None:
    """The image with just the `wanted` channels, in their order. None if only their positions can match them."""
    own, folded = _folded(usable_names(image)), _folded(wanted)
    are_made_up = _are_only_numbers(own) or _are_only_numbers(folded)
    if own and folded and {*folded} <= {*own} and (len(own) == len(folded) or not (are_made_up or image.chosen)):
        return image if own == folded else with_channels_at(image, [*map(own.index, folded)])
    if not own or not folded or are_made_up or image.chosen:
        return None
    numbers = ",".join(map(str, range(len(wanted))))
    raise FileError(
        f"{image.name}: has the channels {', '.join(image.channel_names)}, but {other} has {', '.join(wanted)}; if"
        f" those are the same under other names, pick them in that order, as in --channels {numbers}"
    )
