"""Formats numbers and users' text for display."""

import math
import unicodedata
from typing import NamedTuple


class Summary(NamedTuple):
    """A result for the terminal or the batch page: one line, then rows of label and value."""

    headline: str
    rows: list[tuple[str, str]]


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters and undecodable bytes replaced by escape sequences."""
    if text.isprintable():
        return text
    return "".join(
        character
        if character.isprintable() or _is_spacing(character)
        else character.encode("unicode_escape").decode()
        for character in text
    )


def _is_spacing(character: str) -> bool:
    """Return whether `character` is a space or a joiner, which ordinary text in many scripts contains."""
    return unicodedata.category(character) == "Zs" or character in "\u200c\u200d"


def format_number(value: float) -> str:
    """Return `value` with four significant digits, or with every digit of a longer integer part."""
    return f"{value:,.0f}" if 1000 <= math.fabs(value) < 1e15 else f"{value:z.4g}"


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage with three significant digits."""
    return f"{100 * fraction:.3g}%"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
