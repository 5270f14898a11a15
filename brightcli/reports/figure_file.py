"""The destination of a figure. It is outside `figures`, which a run without a figure does not import."""

from pathlib import Path
from typing import NamedTuple


class FigureFile(NamedTuple):
    """A path, which may be temporary and have any suffix, and its format: "png", "svg" or "pdf"."""

    path: Path
    format: str = "png"
