"""Units of length and time, and their spellings in files and in `--pixel-size`."""

import math
from typing import NamedTuple

# The units in which sizes are reported.
METERS_PER_UNIT = {
    "nm": 1e-9,
    "um": 1e-6,
    "mm": 1e-3,
    "cm": 1e-2,
    "m": 1.0,
    "km": 1e3,
    "in": 0.0254,
    "ft": 0.3048,
}


class Length(NamedTuple):
    """A length whose `unit` is a key of `METERS_PER_UNIT`."""

    value: float
    unit: str

    def convert_unit(self, unit: str) -> Length:
        """Return the same length in `unit`."""
        return Length(self.value * (METERS_PER_UNIT[self.unit] / METERS_PER_UNIT[unit]), unit)


# The length that each spelling denotes. ImageJ writes non-ASCII characters as literal escape sequences.
UNIT_SPELLINGS = {
    **{unit: Length(1.0, unit) for unit in METERS_PER_UNIT},
    "pm": Length(1e-3, "nm"),
    **dict.fromkeys(("angstrom", "\u00c5", "\u00e5", r"\u00c5"), Length(0.1, "nm")),
    "nanometer": Length(1.0, "nm"),
    **dict.fromkeys(("micron", "microns", "micrometer"), Length(1.0, "um")),
    **dict.fromkeys(("\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", r"\u00b5m"), Length(1.0, "um")),
    "millimeter": Length(1.0, "mm"),
    **dict.fromkeys(("meter", "metre"), Length(1.0, "m")),
    **dict.fromkeys(("inch", "inches"), Length(1.0, "in")),
}
# Only their case distinguishes these symbols from those of millimeters and picometers.
_UPPERCASE_SI_SYMBOLS = {"Mm": Length(1e3, "km"), "Pm": Length(1e12, "km")}


def parse_length(value: float, spelling: str) -> Length | None:
    """Return a length that a file specifies, ignoring the case of `spelling` unless it is an SI symbol.

    The result is None if `spelling` is not a unit of length, or `value` is not positive and finite.
    """
    spelling = spelling.strip()
    unit_length = _UPPERCASE_SI_SYMBOLS.get(spelling) or UNIT_SPELLINGS.get(spelling.lower())
    if unit_length is None or not 0 < value < math.inf:
        return None
    return Length(value * unit_length.value, unit_length.unit)


_SECONDS_PER_SPELLING = {
    "ns": 1e-9,
    **dict.fromkeys(("us", "usec", "\N{MICRO SIGN}s", r"\u00b5s"), 1e-6),
    **dict.fromkeys(("ms", "msec"), 1e-3),
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0),
    **dict.fromkeys(("min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}


def parse_duration(value: float, spelling: str) -> float | None:
    """Return a duration in seconds, or None if `spelling` is no unit of time or `value` is not positive."""
    seconds = value * _SECONDS_PER_SPELLING.get(spelling.strip().lower(), 0)
    return seconds if 0 < seconds < math.inf else None
