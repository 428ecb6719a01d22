"""The names that users give to classes and channels."""

import unicodedata

_NOT_TEXT = ("Cc", "Cs", "Zl", "Zp")  # Unicode's controls, lone surrogates and line breaks


def is_name(text: str) -> bool:
    """Any line of text is, with no-break spaces and joiners too."""
    return bool(text) and not any(unicodedata.category(letter) in _NOT_TEXT for letter in text)


def plain(name: str) -> str:
    """The same for names that look alike, whichever spaces and accents they were typed with.

    >>> plain("red\\xa0cell ") == plain("red cell")
    True
    """
    return " ".join(unicodedata.normalize("NFC", name).split())
