"""Small numerical routines that the stages of change detection share."""

import cv2
import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks import Array

# A residual whose square is this multiple of the median gets half of the full weight.
_HALF_WEIGHT_RATIO = 5.0
# Squares above this multiple of the median are left out of it, so that a strong change does not shift it.
_TRIMMING_RATIO = 30.0


def compute_logarithm(values: Array) -> Array:
    """Return the natural logarithm of positive, finite `values`. NumPy's takes four times as long."""
    return np.asarray(cv2.log(values.reshape(1, -1))).reshape(values.shape)


def create_table(values: Array, dtype: DTypeLike = np.float32) -> Array:
    """Return a table for `apply_table` that starts with at most 65,536 `values`."""
    table = np.zeros(1 << 16, dtype)
    table[: len(values)] = values
    return table


def apply_table(table: Array, positions: Array) -> Array:
    """Return the entries of `table` at `positions`, which are truncated to uint16."""
    indices = positions.astype(np.uint16, copy=False).reshape(1, -1)
    return np.asarray(cv2.LUT(indices, table) if indices.size else table[:0]).reshape(positions.shape)


def count_values(values: Array, bin_count: int) -> Array:
    """Return how often each integer below `bin_count` occurs among fewer than 2**24 uint16 `values`."""
    if not values.size:
        return np.zeros(bin_count, np.int64)
    return np.asarray(
        cv2.calcHist([values.reshape(1, -1)], [0], None, [bin_count], [0, bin_count]), np.int64
    ).ravel()


def compute_channel_mean(values: Array) -> Array:
    """Return the mean along the first axis. That of a single channel is not a copy."""
    return np.asarray(values.mean(axis=0) if len(values) > 1 else values[0])


def compute_mean_square(values: Array) -> Array:
    """Return the mean of the squares along the first axis, which holds the channels."""
    if len(values) == 1:
        return np.asarray(np.square(values[0]))
    total: Array = np.einsum("c...,c...->...", values, values)
    total *= total.dtype.type(1 / len(values))
    return total


def compute_quantiles(values: Array, fractions: list[float]) -> Array:
    """Return order statistics along the last axis. Unlike `np.quantile`, this does not import `numpy.ma`."""
    indices = np.multiply(fractions, values.shape[-1]).astype(int).clip(0, values.shape[-1] - 1)
    ranked = np.partition(values, indices[0]) if len(indices) == 1 else np.sort(values)
    return np.asarray(ranked.take(indices, axis=-1))


def compute_median(values: Array) -> float:
    """Return the upper median of a non-empty 1-D array."""
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])


def compute_trimmed_median(squares: Array) -> float:
    """Return the median of the non-negative `squares` that are not gross outliers."""
    return compute_median(squares[squares <= _TRIMMING_RATIO * compute_median(squares)])


def compute_robust_weights(squared_residuals: Array, variance_floor: float) -> Array:
    """Return weights in (0, 1] that fall steeply for residuals far above the median."""
    half_weight_square = _HALF_WEIGHT_RATIO * (
        compute_trimmed_median(squared_residuals) + variance_floor / 10
    )
    ratios = np.minimum(squared_residuals / half_weight_square, 1e9)
    return np.asarray(1 / (1 + ratios * ratios))


def multiply_channels(matrix: Array, values: Array) -> Array:
    """Return `matrix` [M, C] applied to the channels of `values` [C, ...]."""
    if matrix.shape == (1, 1):
        return np.asarray(values * matrix[0, 0])
    products: Array = matrix @ values.reshape(len(values), -1)
    return products.reshape(len(matrix), *values.shape[1:])


def solve_nonnegative(gram: Array, moments: Array) -> Array:
    """Return a non-negative least-squares solution from its normal equations, by backward elimination."""
    norms = np.sqrt(gram.diagonal(), dtype=np.float64) + 1e-30
    correlations = gram / norms / norms[:, None] + 1e-5 * np.eye(len(gram))
    moments = moments / norms
    while (solution := np.linalg.solve(correlations, moments)).min() < 0:
        index = solution.argmin()
        correlations[index] = correlations[:, index] = moments[index] = 0
        correlations[index, index] = 1
    return np.asarray(solution / norms)
