"""Leverage weights for images of sparse features on a uniform background, such as star fields."""

from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array
from brightcli.engine.normalization.robust.parameters import RobustParameters


class BackgroundWeighting(NamedTuple):
    """Weights that keep both the background and the brightest features from dominating the fit.

    A uniform background is one intensity observed many times, so its noise biases the gain toward 0.
    Deviations are absolute differences from the median intensity.

    Attributes:
        background_radius: Pixels with at most this deviation are background.
        background_weight: Their weight, which makes their total weight at most that of the features.
        max_deviation: Beyond this deviation, weights decrease so that the leverage stays constant.
    """

    background_radius: float
    background_weight: float
    max_deviation: float

    def compute_weights(self, deviations: Array) -> Array:
        """Return the weight of each pixel, given its deviation."""
        ratios = self.max_deviation / np.maximum(deviations, self.max_deviation)
        return np.where(deviations <= self.background_radius, self.background_weight, np.square(ratios))


def detect_uniform_background(
    deviations: Array,
    squared_residuals: Array,
    intensity_iqr: float,
    scale: float,
    parameters: RobustParameters,
) -> BackgroundWeighting | None:
    """Return the weighting for a uniform background with features, or None for any other image.

    Args:
        deviations: The absolute difference of each pixel from the median intensity of the inliers.
        squared_residuals: The squared residual of each pixel from the initial line.
        intensity_iqr: The interquartile range of the intensities of the inliers.
        scale: The residual scale of the initial line.
        parameters: The tuning constants.
    """
    if intensity_iqr >= parameters.max_background_iqr * scale:
        return None
    radius = max(parameters.norm.cutoff * scale, parameters.background_iqr_multiple * intensity_iqr)
    is_near_line = squared_residuals < np.square(deviations / 2)
    is_feature = (deviations > radius) & is_near_line
    feature_deviations = np.sort(deviations[is_feature])
    feature_count = len(feature_deviations)
    if feature_count < parameters.min_feature_count:
        return None
    return BackgroundWeighting(
        background_radius=radius,
        background_weight=min(1.0, feature_count / (len(deviations) - feature_count + 1)),
        max_deviation=float(feature_deviations[feature_count * 9 // 10]),
    )
