"""The conversion of a score to a p-value: the fraction of unchanged pixels that score at least as high."""

import math

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.change.maps import MIN_P_VALUE
from brightcli.engine.change.statistics import apply_table, create_table
from brightcli.structures import internal_dataclass

# The table is indexed by the leading bits of the float32 `score + offset`, which is at least 1.
_DISCARDED_BIT_COUNT = 12
_FIRST_INDEX = int(np.float32(1).view(np.int32)) >> _DISCARDED_BIT_COUNT
_TABLE_SIZE = 14 << (23 - _DISCARDED_BIT_COUNT)
_MAX_SHIFTED_SCORE = 2.0**14 - 1


@internal_dataclass
class TailParameters:
    """The extrapolation of the null distribution beyond the counted scores.

    Each further decade of p takes a longer step in score than the one before, by a constant factor.

    Attributes:
        start: The p-value at which extrapolation starts...
        min_count: ...or a higher one, so that this many scores lie beyond it.
        margin: The factor is the one measured on the last two counted decades times this margin, which keeps
            the extrapolated tail heavier than the true one.
        growth_range: The limits of the factor.
        min_step: The shortest step.
    """

    start: float = 0.001
    min_count: int = 20
    margin: float = 1.3
    growth_range: tuple[float, float] = (1.1, 3.0)
    min_step: float = 0.3


@internal_dataclass
class Calibration:
    """A decreasing table of p-values for scores whose null distribution has a spread of about 1."""

    offset: float
    table: Array

    @classmethod
    def fit(cls, null_scores: Array, tail: TailParameters | None = None) -> Calibration:
        """Return the calibration under which the non-empty `null_scores` have uniform p-values."""
        tail = tail or TailParameters()
        ranked = np.sort(null_scores)
        count = len(ranked)
        start_p = min(max(tail.start, tail.min_count / count), 0.125)
        decade = min(10.0, math.sqrt(0.5 / start_p))
        inner, middle, start = (float(ranked[int(count * (1 - start_p * decade**k))]) for k in (2, 1, 0))
        step = max(start - middle, tail.min_step)
        growth = float(np.clip(tail.margin * step / max(middle - inner, tail.min_step), *tail.growth_range))
        offset = 1 - float(ranked[0])
        scores = _compute_table_scores(offset)
        counted = 1 - np.searchsorted(ranked, scores[scores <= start]) / count
        distances = (scores[len(counted) :].astype(np.float64) - start) / step
        decades = np.log1p(distances * (1 - 1 / growth)) / math.log(growth)
        return cls.from_table(offset, np.concatenate([counted, start_p * decade**-decades]))

    @classmethod
    def from_table(cls, offset: float, p_values: Array) -> Calibration:
        """Return the calibration with one of `p_values` for each entry of `scores`."""
        return cls(offset, create_table(np.clip(p_values, MIN_P_VALUE, 1)))

    @property
    def scores(self) -> Array:
        """The lowest score of each entry of the table."""
        return _compute_table_scores(self.offset)

    def compute_p_values(self, scores: Array) -> Array:
        """Return the p-value of each of the finite float32 `scores`."""
        shifted = scores + np.float32(self.offset)
        indices = shifted.clip(1, _MAX_SHIFTED_SCORE, out=shifted).view(np.int32)
        indices >>= _DISCARDED_BIT_COUNT
        indices -= _FIRST_INDEX
        return apply_table(self.table, indices)


def _compute_table_scores(offset: float) -> Array:
    bits: Array = (np.arange(_TABLE_SIZE, dtype=np.int32) + _FIRST_INDEX) << _DISCARDED_BIT_COUNT
    return np.asarray(bits.view(np.float32) - np.float32(offset))
