"""Weighted first and second moments of paired values, and the closed-form line fits based on them."""

import math
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array

# Two float64 rows of this length fit in the L2 cache.
_CHUNK_LENGTH = 1 << 16
# A matrix product with a short vector of ones is faster than `sum`.
_SEGMENT_LENGTH = 256
_ONES = np.ones(_SEGMENT_LENGTH)


class Line(NamedTuple):
    """The line `y = a * x + b`, with gain `a` and offset `b`."""

    a: float
    b: float

    def predict(self, x: Array) -> Array:
        """Return `a * x + b` as a new float64 array."""
        y: Array = np.multiply(x, self.a, dtype=np.float64)
        y += self.b
        return y

    def compute_residuals(self, x: Array, y: Array) -> Array:
        """Return `a * x + b - y` as a new float64 array."""
        residuals = self.predict(x)
        residuals -= y
        return residuals


class Moments(NamedTuple):
    """The weighted moments of pairs (x, y). The `fit_` methods require `has_variance`, except `fit_offset`.

    Attributes:
        pixel_count: The number of pairs with nonzero weight.
        total_weight: The sum of the weights.
        mean_x, mean_y: The weighted means.
        sum_xx, sum_xy, sum_yy: Weighted sums of products of deviations from the means. Uncentered sums
            would suffer catastrophic cancellation on data such as 1e9 + noise.
    """

    pixel_count: int = 0
    total_weight: float = 0.0
    mean_x: float = 0.0
    mean_y: float = 0.0
    sum_xx: float = 0.0
    sum_xy: float = 0.0
    sum_yy: float = 0.0

    def merge(self, other: Moments) -> Moments:
        """Return the moments of the union of both sets, by the update of Chan, Golub and LeVeque."""
        if not self.total_weight or not other.total_weight:
            return self if self.total_weight else other
        total_weight = self.total_weight + other.total_weight
        other_fraction = other.total_weight / total_weight
        delta_x, delta_y = other.mean_x - self.mean_x, other.mean_y - self.mean_y
        cross_weight = self.total_weight * other_fraction
        return Moments(
            self.pixel_count + other.pixel_count,
            total_weight,
            self.mean_x + delta_x * other_fraction,
            self.mean_y + delta_y * other_fraction,
            self.sum_xx + other.sum_xx + delta_x * delta_x * cross_weight,
            self.sum_xy + other.sum_xy + delta_x * delta_y * cross_weight,
            self.sum_yy + other.sum_yy + delta_y * delta_y * cross_weight,
        )

    @property
    def has_variance(self) -> bool:
        """Whether neither x nor y is constant."""
        return self.sum_xx > 0 and self.sum_yy > 0

    @property
    def std_x(self) -> float:
        """The weighted standard deviation of x."""
        return math.sqrt(self.sum_xx / self.total_weight)

    @property
    def std_y(self) -> float:
        """The weighted standard deviation of y."""
        return math.sqrt(self.sum_yy / self.total_weight)

    @property
    def r2(self) -> float:
        """The squared correlation; NaN if x or y is constant."""
        if not self.has_variance:
            return math.nan
        return min(1.0, (self.sum_xy / self.sum_xx) * (self.sum_xy / self.sum_yy))

    def compute_rmse(self, line: Line) -> float:
        """Return the weighted root mean square of the residuals of `line`."""
        a, b = line
        variance = max(0.0, self.sum_yy - 2 * a * self.sum_xy + a * a * self.sum_xx) / self.total_weight
        return math.hypot(math.sqrt(variance), a * self.mean_x + b - self.mean_y)

    def fit_offset(self, gain: float) -> Line:
        """Return the line with slope `gain` through the means."""
        return Line(gain, self.mean_y - gain * self.mean_x)

    def fit_least_squares(self) -> Line:
        """Return the least-squares regression line of y on x."""
        return self.fit_offset(self.sum_xy / self.sum_xx)

    def fit_matching_moments(self) -> Line:
        """Return the line that gives x the mean and standard deviation of y."""
        return self.fit_offset(math.sqrt(self.sum_yy / self.sum_xx))

    def fit_reduced_major_axis(self) -> Line:
        """Return the major axis of the standardized values, which does not depend on their units."""
        return self.fit_offset(math.copysign(self.fit_matching_moments().a, self.sum_xy))


def compute_moments(x: Array, y: Array, weights: Array | None = None) -> Moments:
    """Return the moments of the 1-D arrays `x` and `y`, with optional nonnegative float64 `weights`."""
    pixel_count = len(x)
    total_weight = pixel_count if weights is None else float(weights.sum())
    if not total_weight:
        return Moments()
    if weights is None and all(values.dtype.kind in "iu" and values.itemsize <= 2 for values in (x, y)):
        # The sums of a chunk are integers below 2**53, so Python's integers center them without rounding.
        chunk_sums = _sum_chunks(x, y, None, None)
        sx, sy, sxx, sxy, syy = (sum(map(int, column)) for column in zip(*chunk_sums, strict=True))
        centered = (pixel_count * sxx - sx * sx, pixel_count * sxy - sx * sy, pixel_count * syy - sy * sy)
        return Moments(pixel_count, pixel_count, *(value / pixel_count for value in (sx, sy, *centered)))
    # Shifting by one of the pixels keeps the sums small, and makes those of a constant image exactly zero.
    pivot = pixel_count // 2 if weights is None else int(weights.argmax())
    origin = np.array([[x[pivot]], [y[pivot]]], np.float64)
    sx, sy, sxx, sxy, syy = np.sum(_sum_chunks(x, y, weights, origin), axis=0).tolist()
    shifted_mean_x, shifted_mean_y = sx / total_weight, sy / total_weight
    return Moments(
        pixel_count if weights is None else int(np.count_nonzero(weights)),
        total_weight,
        float(x[pivot]) + shifted_mean_x,
        float(y[pivot]) + shifted_mean_y,
        sxx - sx * shifted_mean_x,
        sxy - sx * shifted_mean_y,
        syy - sy * shifted_mean_y,
    )


def _sum_chunks(x: Array, y: Array, weights: Array | None, origin: Array | None) -> list[tuple[float, ...]]:
    """Return each chunk's weighted sums of x, y, xx, xy and yy, after subtracting `origin` [2, 1]."""
    padded_length = -(-len(x) // _SEGMENT_LENGTH) * _SEGMENT_LENGTH
    buffer = np.empty((2, min(padded_length, _CHUNK_LENGTH)))
    chunk_sums = []
    for start in range(0, len(x), _CHUNK_LENGTH):
        chunk = slice(start, start + _CHUNK_LENGTH)
        length = min(_CHUNK_LENGTH, len(x) - start)
        rows = buffer[:, :length]
        rows[0], rows[1] = x[chunk], y[chunk]
        if origin is not None:
            rows -= origin
        chunk_x, chunk_y = rows
        if weights is None:
            buffer[:, length:] = 0
            weighted_x, weighted_y = rows
            segment_sums = buffer.reshape(-1, _SEGMENT_LENGTH).dot(_ONES)
            sums = segment_sums.reshape(2, -1).sum(axis=1)
        else:
            weighted_x, weighted_y = rows * weights[chunk]
            sums = rows @ weights[chunk]
        chunk_sums.append((*sums, weighted_x.dot(chunk_x), weighted_x.dot(chunk_y), weighted_y.dot(chunk_y)))
    return chunk_sums
