"""The fields that describe the alignment of a pair, in the reports of maps and of masks."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from brightcli.engine.registration.alignment import AlignedPair, AppliedTransform


class AlignmentFields(TypedDict):
    """The keyword arguments of `MapStatistics` and `Measurement` that docs/reports.md describes."""

    shift: dict[str, float] | None
    transform: AppliedTransform | None
    compared_fraction: float | None


def describe_alignment(pair: AlignedPair | None, compared_count: int) -> AlignmentFields:
    """Return the fields for a frame in which `compared_count` pixels were compared; None without `pair`."""
    if pair is None:
        return {"shift": None, "transform": None, "compared_fraction": None}
    first_axis = 1 if pair.before.spatial_shape[0] == 1 else 0
    return {
        "shift": dict(zip("zyx"[first_axis:], pair.shift[first_axis:], strict=True)) if pair.shift else None,
        "transform": pair.transform,
        "compared_fraction": pair.measure_compared_fraction(compared_count),
    }


def combine_alignments(compared_fractions: Iterable[float | None]) -> AlignmentFields:
    """Return the fields for a series: the lowest of the known `compared_fractions`, and no transform."""
    lowest = min((fraction for fraction in compared_fractions if fraction is not None), default=None)
    return {"shift": None, "transform": None, "compared_fraction": lowest}
