"""Order statistics and histograms of 1-D arrays."""

import numpy as np

from brightcli.blocks import Array


def compute_upper_median(values: Array) -> float:
    """Return the upper median, which is an element of `values`. `np.median` would import `numpy.ma`."""
    return compute_quantile(values, 0.5)


def compute_quantile(values: Array, quantile: float) -> float:
    """Return the element of `values` at `quantile`, which is at least 0 and less than 1."""
    rank = int(quantile * len(values))
    return float(np.partition(values, rank)[rank])


def find_weighted_quantile_indices(weights: Array, quantiles: Array) -> Array:
    """Return the indices at which the running sum of `weights` reaches `quantiles` (0 to 1) of its total."""
    cumulative_weights = np.cumsum(weights)
    indices: Array = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    return indices


def count_levels(values: Array) -> tuple[Array, Array]:
    """Return the distinct `values` in ascending order, as float64, and the count of each."""
    if values.dtype.kind == "u" and values.itemsize <= 2:
        counts = np.bincount(values)
        levels = np.flatnonzero(counts)
        return levels.astype(np.float64), counts[levels]
    sorted_values = np.sort(values)
    differs = sorted_values[1:] != sorted_values[:-1]
    run_starts = np.flatnonzero(np.concatenate([[values.size > 0], differs]))
    return sorted_values[run_starts].astype(np.float64), np.diff(run_starts, append=values.size)


def compute_min_spacing(levels: Array) -> float:
    """Return the smallest difference between the ascending `levels`, or 0 if there are fewer than two."""
    return float(np.diff(levels).min()) if len(levels) > 1 else 0.0


def estimate_quantization_step(values: Array) -> float:
    """Return the step to which `values` were rounded, such as 257 for 8-bit data scaled to 16 bits."""
    return compute_min_spacing(count_levels(values)[0])
