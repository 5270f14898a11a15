"""The record of how a p-value map was computed."""

from dataclasses import dataclass

from brightcli.settings import Window


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Stored in a map file, so that `fuse` and `threshold` interpret its p-values correctly.

    The attribute names are the JSON keys in the file, so they must not change.

    Attributes:
        basic: Whether the training pixels included the changed ones. The p-values are then uniform
            whether or not anything changed.
        windows: The neighborhoods over which p-values have been combined, in order. Each one dilates a
            changed region by its radius.
        learnt_from: The count of training pixels that calibrated the p-values, which limits the precision
            of a volume estimate; 0 if unknown.
        in_plane_windows: Like `windows`, for neighborhoods that did not extend along z.
        calibrated: False if a published formula was applied literally. The p-values of unchanged pixels
            are then not uniform, and their distribution has to be measured on the map.
        related: False if the compared images share no structure; in a series, those of any frame.
    """

    basic: bool = False
    windows: tuple[Window, ...] = ()
    learnt_from: int = 0
    in_plane_windows: tuple[Window, ...] = ()
    calibrated: bool = True
    related: bool = True
