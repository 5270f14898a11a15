"""The scattergram of Bromiley, Thacker and Courtney, on the axes that the pair's model provides.

Columns are quantiles of the predicted intensity, and rows are standardized residuals. A pixel is as unusual
as the mass of the cells in its column that are rarer than its own. A common second mode is therefore not
unusual, and the valley between two modes is.
"""

import math

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.change.filters import filter_gaussian
from brightcli.engine.change.statistics import apply_table, compute_quantiles, create_table
from brightcli.structures import internal_dataclass

_LEVEL_COUNT = 1024
_ROW_COUNT = 4096
# Counts are taken in rows that are this many times coarser.
_ROW_MERGE_FACTOR = 8
# Rows are uniform in z / (|z| + _ROW_KNEE): narrow near 0, and wide in the tails.
_ROW_KNEE = 6.0
_NORMAL_SCORES = np.linspace(-3.5, 3.5, 141)
_NORMAL_CDF = np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in _NORMAL_SCORES])


@internal_dataclass
class ScattergramParameters:
    """Constants of the scattergram.

    Attributes:
        max_column_count: The number of columns of a large sample. At most 16, since cells are uint16.
        min_column_size: The fewest pixels in a column.
        prior_size: Each column is mixed with this many pixels of the distribution of all columns.
        smoothing_row_count: The sigma, in coarse rows, of the smoothing that orders cells by density.
        rare_fraction: Beyond the rows that hold all but this fraction, distance replaces counting.
    """

    max_column_count: int = 16
    min_column_size: int = 8000
    prior_size: int = 1000
    smoothing_row_count: float = 5.0
    rare_fraction: float = 0.01


@internal_dataclass
class Scattergram:
    """Converts a standardized residual to the normal score that is equally unusual in its column.

    Attributes:
        intensity_range: The predicted intensities that `column_centers` covers.
        column_centers: For each level of that range, the index in `scores` of its column's middle row.
        scores: The normal score of each cell: signed for a one-sided test, else its magnitude.
    """

    intensity_range: tuple[float, float]
    column_centers: Array
    scores: Array

    @classmethod
    def fit(
        cls, intensities: Array, residuals: Array, is_one_sided: bool, parameters: ScattergramParameters
    ) -> Scattergram:
        """Count the unchanged pixels with the predicted `intensities` and standardized `residuals` [N]."""
        column_count = min(max(len(residuals) // parameters.min_column_size, 1), parameters.max_column_count)
        fractions = np.linspace(0.01, 0.99, column_count + 1).tolist()
        low, *edges, high = compute_quantiles(
            intensities[:: 1 + len(intensities) // 16384], fractions
        ).tolist()
        high = max(high, low + 1e-3)
        columns = np.searchsorted(edges, np.linspace(low, high, _LEVEL_COUNT))
        centers = create_table((columns + 0.5) * _ROW_COUNT)
        cells = cls((low, high), centers, np.empty(0))._find_cells(intensities, residuals)
        coarse, fine = (
            _compute_row_residuals(count) for count in (_ROW_COUNT // _ROW_MERGE_FACTOR, _ROW_COUNT)
        )
        counts: Array = np.bincount(cells // _ROW_MERGE_FACTOR, minlength=column_count * len(coarse))
        counts = counts.reshape(column_count, -1)
        masses: Array = counts + counts.sum(axis=0) * (parameters.prior_size / len(residuals))
        masses /= masses.sum(axis=1, keepdims=True)
        score_column = _score_by_rank if is_one_sided else _score_by_density
        scores = [np.interp(fine, coarse, score_column(mass, coarse, parameters)) for mass in masses]
        return cls((low, high), centers, create_table(np.ravel(scores)))

    def compute_scores(self, intensities: Array, residuals: Array) -> Array:
        """Return the normal score of each pixel."""
        return apply_table(self.scores, self._find_cells(intensities, residuals))

    def _find_cells(self, intensities: Array, residuals: Array) -> Array:
        low, high = self.intensity_range
        levels = intensities.clip(low, high)
        levels -= low
        levels *= (_LEVEL_COUNT - 1) / (high - low)
        rows = np.abs(residuals)
        rows += _ROW_KNEE
        np.divide(residuals, rows, out=rows)
        rows *= _ROW_COUNT / 2 - 0.5
        rows += apply_table(self.column_centers, levels)
        return np.asarray(rows.astype(np.uint16))


def _compute_row_residuals(row_count: int) -> Array:
    compressed = (np.arange(row_count) + 0.5) * 2 / row_count - 1
    return np.asarray(_ROW_KNEE * compressed / (1 - np.abs(compressed)))


def _to_normal_scores(cdf: Array) -> Array:
    return np.asarray(np.interp(cdf, _NORMAL_CDF, _NORMAL_SCORES))


def _score_by_rank(mass: Array, residuals: Array, parameters: ScattergramParameters) -> Array:
    cdf = np.cumsum(mass) - mass / 2
    tail = parameters.rare_fraction / 2
    low, high = np.interp([tail, 1 - tail], cdf, residuals)
    scores = _to_normal_scores(cdf.clip(tail, 1 - tail))
    deviation = max(high - low, 1e-3) / (scores[-1] - scores[0])
    return np.asarray(scores + (residuals - residuals.clip(low, high)) / deviation)


def _score_by_density(mass: Array, residuals: Array, parameters: ScattergramParameters) -> Array:
    heights = np.gradient(residuals)
    smoothed = filter_gaussian(mass[None, None], (0, 0, parameters.smoothing_row_count)).ravel()
    order = np.argsort(smoothed / heights, kind="stable")
    rarer_mass = np.empty(len(mass))
    rarer_mass[order] = np.cumsum(mass[order]) - mass[order] / 2
    is_common = rarer_mass > parameters.rare_fraction
    scores = _to_normal_scores(1 - np.maximum(rarer_mass, parameters.rare_fraction) / 2)
    mode_count = np.count_nonzero(is_common & ~np.roll(is_common, 1))
    deviation = heights[is_common].sum() / (2 * scores.max() * max(mode_count, 1))
    upper_edges = np.where(is_common, residuals + heights / 2, -np.inf)
    lower_edges = np.where(is_common, residuals - heights / 2, np.inf)
    below = np.maximum.accumulate(upper_edges)
    above = np.minimum.accumulate(lower_edges[::-1])[::-1]
    distances = np.minimum(residuals - below, above - residuals)
    return np.asarray(scores + np.maximum(distances, 0) / deviation)
