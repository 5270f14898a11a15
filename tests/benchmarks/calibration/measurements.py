"""Calibration measurements of one synthetic pair, through the Python API."""

from functools import partial

import numpy as np

import brightcli
from tests.support.pairs import make_pair

SIGNIFICANCE_LEVELS = (0.01, 0.001)
# For each significance level, the accepted range of the false positive rate divided by that level.
RATIO_BOUNDS = ((0.8, 1.25), (0.5, 2.0))

# `make_pair` returns [C, Z, Y, X] arrays.
subtract = partial(brightcli.subtract, channel_axis=0)
detect = partial(brightcli.detect, channel_axis=0)


def compute_false_positive_ratios(null_map):
    """Return, for each significance level, the fraction of p-values at or below it, divided by it."""
    return [np.mean(null_map.map <= level) / level for level in SIGNIFICANCE_LEVELS]


def compute_null_maps(condition, seed, side=512):
    """Return, by name, every kind of map whose p-values must be uniform, for pairs without change."""
    before, after, _ = make_pair(condition, seed, side=side)
    two_sided = subtract(before, after)
    brighter = subtract(before, after, tail="brighter")
    independent = subtract(*make_pair(condition, seed + 1000, side=side)[:2])
    cross = brightcli.fuse(two_sided)
    return {
        "subtract": two_sided,
        "brighter": brighter,
        "darker": subtract(before, after, tail="darker"),
        "cross": cross,
        "5 x 5": brightcli.fuse(two_sided, window=5),
        "three maps": brightcli.fuse(two_sided, independent, brighter),
        "with itself": brightcli.fuse(two_sided, two_sided),
        "nested": brightcli.fuse(cross, brightcli.fuse(independent)),
    }


def has_empty_mask(p_value_map):
    """Return whether the default threshold flags no pixel."""
    return not brightcli.threshold(p_value_map).mask.any()


def measure_volume_error(p_value_map, truth):
    """Return the relative error of `changed_pixels`, and whether its interval covers the ground truth."""
    result = brightcli.threshold(p_value_map)
    lower, upper = result.changed_pixels_interval
    return result.changed_pixels / truth.sum() - 1, lower <= truth.sum() <= upper
