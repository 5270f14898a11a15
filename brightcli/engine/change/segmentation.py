"""The mask of changed pixels. Every decision is local, so no region affects the threshold of another.

A region is flagged if it is significant or salient. It is significant if its z-score is high in both
directions, which serves clean scenes. It is salient if it is large against both the typical residual and
the scene's contrast, which serves natural scenes in which everything differs a little.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from brightcli.blocks import Array, Mask, ShapeZYX
from brightcli.engine.change.filters import get_gaussian_kernels
from brightcli.engine.change.model import (
    FINE_SCALE,
    PIXEL_SCALE,
    SCALES,
    WIDE_SCALE,
    Comparison,
    PairModel,
    Residuals,
)
from brightcli.engine.change.statistics import compute_logarithm, compute_mean_square, compute_quantiles
from brightcli.settings import PairSettings
from brightcli.structures import internal_dataclass


@internal_dataclass
class SegmentationParameters:
    """Constants of the segmentation. Radii and scales are in pixels of a 2-D image.

    Attributes:
        peak_z_scores: At each of `SCALES`, the z-score that makes a region significant.
        outline_z_score: The lowest z-score of a pixel in a significant region.
        certain_z_score: A single pixel above this is always flagged.
        normal_tail: The 99.8th percentile of normal z-scores. A pair whose unchanged pixels have a higher
            one gets thresholds that are higher by the ratio...
        tail_exponent: ...to this power...
        max_tail_factor: ...up to this factor.
        halo_fraction: A significant pixel has at least this fraction of the highest amplitude within
            `support_radius`. Weaker ones are the shadow, glow or ringing of that change.
        salience_threshold: The pooled evidence that makes a pixel salient.
        salience_scales: The two sigmas over which the evidence is pooled.
        rarity_weights: The weights in the evidence of the z-score, of the residual over its median, and of
            the part of the residual that no small shift explains.
        effect_gain: The factor of the squared effect size in the evidence.
        shift_radius: The largest such shift.
        coverage_exponent: Evidence near invalid pixels is multiplied by the valid fraction to this power.
        support_radius: A salient pixel lies within this radius of one that the variance model cannot explain.
        support_terms: That takes a z-score of a constant, plus a multiple of the scene's signal-to-noise
            ratio, plus a multiple of the residual over its median; at most the peak z-score.
        reverse_support_fraction: The other direction must reach this fraction of that z-score.
        large_change_fraction: The fraction of the image from which a change is large.
        edge_radius: A pixel is on the outer margin of a region if, within this radius, ...
        edge_fraction: ...its amplitude is significantly below this fraction of the maximum.
        hole_radius: Holes up to this radius that the removal of margins leaves are filled...
        max_hole_z_score: ...unless the change is this many times the noise, which rules out a coincidence.
        screen_margin: The screen applies the thresholds times this factor, at the lowest variance.
        screen_radius: Pixels within this radius of one that passes the screen are segmented.
        context_radius: Inputs beyond this radius have almost no effect on the mask.
    """

    peak_z_scores: tuple[float, float, float] = (16.0, 6.5, 6.0)
    outline_z_score: float = 4.0
    certain_z_score: float = 30.0
    normal_tail: float = 3.2
    tail_exponent: float = 1.5
    max_tail_factor: float = 2.5
    halo_fraction: float = 0.3
    salience_threshold: float = 1.5
    salience_scales: tuple[float, float] = (0.8, 6.0)
    rarity_weights: tuple[float, float, float] = (0.18, 0.18, 0.64)
    effect_gain: float = 10.0
    shift_radius: int = 2
    coverage_exponent: float = 3.0
    support_radius: int = 15
    support_terms: tuple[float, float, float] = (1.2, 0.3, 0.25)
    reverse_support_fraction: float = 0.45
    large_change_fraction: float = 0.05
    edge_radius: int = 4
    edge_fraction: float = 0.48
    hole_radius: int = 3
    max_hole_z_score: float = 100.0
    screen_margin: float = 0.85
    screen_radius: int = 2
    context_radius: int = 12


def _reduce_minimum(arrays: Iterable[Array]) -> Array:
    return np.asarray(reduce(np.minimum, arrays))


def _reduce_maximum(arrays: Iterable[Array]) -> Array:
    return np.asarray(reduce(np.maximum, arrays))


def find_eligible(comparison: Comparison, settings: PairSettings, scale: float) -> Mask:
    """Return where the difference at `scale` has the sign and the size that `settings` count as change."""
    if settings.tail == "both" and not settings.min_change:
        return np.ones(comparison.pair.filters.shape, bool)
    difference = comparison.pair.filters.smooth(comparison.difference, scale)
    # The tolerance keeps a difference of exactly `min_change` from being lost to rounding.
    eligible: Mask = np.abs(difference).max(axis=0) >= settings.min_change * (1 - 1e-4)
    if settings.tail != "both":
        total = difference.sum(axis=0)
        eligible &= total > 0 if settings.tail == "brighter" else total < 0
    return eligible


@internal_dataclass
class Segmenter:
    """Decides which pixels of a block changed.

    Attributes:
        model: The pair's model.
        settings: The sign and size of the differences that count.
        tail_factors: At each scale, the factor on the thresholds for the pair's heavy tail.
        parameters: The constants.
        has_alpha: Whether the last channel is opacity, in which any clear difference is a change.
    """

    model: PairModel
    settings: PairSettings
    tail_factors: dict[float, float]
    parameters: SegmentationParameters
    has_alpha: bool = False

    @classmethod
    def fit(
        cls, comparison: Comparison, core: Mask, settings: PairSettings, parameters: SegmentationParameters
    ) -> Segmenter:
        """Measure the tail of the z-scores on a sample's `core` pixels, away from any significant one."""
        segmenter = cls(comparison.model, settings, dict.fromkeys(SCALES, 1.0), parameters)
        squares = {scale: comparison.get_squared_z_score(scale) for scale in SCALES}
        fine, wide = (squares[scale] > segmenter.get_peak_z_score(scale) ** 2 for scale in SCALES[1:])
        # A change of a large area has wide parts just below the threshold, which are no null samples.
        is_large = np.count_nonzero(wide & core) > parameters.large_change_fraction * np.count_nonzero(core)
        radius = parameters.support_radius if is_large else parameters.edge_radius
        is_null = core & ~comparison.pair.filters.dilate(fine | wide, radius)
        if not is_null.any():
            return segmenter
        factors = {}
        for scale, square in squares.items():
            tail = math.sqrt(compute_quantiles(square[is_null], [0.998])[0])
            factors[scale] = min(
                max(tail / parameters.normal_tail, 1) ** parameters.tail_exponent, parameters.max_tail_factor
            )
        return replace(segmenter, tail_factors=factors)

    def get_peak_z_score(self, scale: float) -> float:
        """Return the z-score at `scale` that makes a region significant."""
        return self.parameters.peak_z_scores[SCALES.index(scale)] * self.tail_factors[scale]

    @property
    def halo(self) -> ShapeZYX:
        """The halo within which inputs have a noticeable effect on `find_mask`."""
        return self.model.geometry.get_radii(self.parameters.context_radius)

    def compute_detection_limit(self) -> float:
        """Return the step in all channels of AFTER at which a patch of 5 x 5 pixels is typically flagged."""
        model, standardizer = self.model, self.model.standardizers[1]
        if model.is_exact:
            return max(float(standardizer.step.max()), self.settings.min_change)
        direction = model.directions[0]
        slopes = standardizer.compute_median_slopes()
        if direction.predictor is model.forward:
            slopes = model.forward.whiten(slopes)
        amplitudes = []
        for scale in SCALES:
            kernels = get_gaussian_kernels(model.geometry.get_sigmas(scale))
            radii = zip(kernels, model.geometry.get_radii(2), strict=True)
            response = math.prod(
                float(kernel[max(len(kernel) // 2 - radius, 0) :][: 2 * radius + 1].sum())
                for kernel, radius in radii
            )
            amplitudes.append(
                self.get_peak_z_score(scale) * math.sqrt(direction.variances[scale].median) / response
            )
        return max(min(amplitudes) / math.sqrt(compute_mean_square(slopes)), self.settings.min_change)

    def find_candidates(self, comparison: Comparison) -> Mask:
        """Return the pixels that could seed a region, from one direction and with no variance model."""
        residuals = comparison.residuals[0]
        candidates = self.find_opacity_changes(comparison)
        for scale in SCALES[: 1 if self.model.is_exact else None]:
            z_score = self.get_peak_z_score(scale)
            if scale:
                z_score = min(z_score, self._get_min_support(), self.parameters.peak_z_scores[1])
            variance = residuals.direction.variances[scale].minimum
            candidates |= (
                residuals.get_square(scale) > (self.parameters.screen_margin * z_score) ** 2 * variance
            )
        return candidates

    def find_mask(self, comparison: Comparison) -> Mask:
        """Return the changed pixels [Z, Y, X] of a block."""
        mask = comparison.get_squared_z_score(PIXEL_SCALE) > self.parameters.certain_z_score**2
        mask &= find_eligible(comparison, self.settings, PIXEL_SCALE)
        if not self.model.is_exact:
            regions = self._find_significant(comparison) | self._find_salient(comparison)
            mask |= self._remove_margins(regions, comparison) if regions.any() else regions
        mask |= self.find_opacity_changes(comparison)
        valid = comparison.pair.filters.valid
        return mask if valid is None else mask & valid

    def find_opacity_changes(self, comparison: Comparison) -> Mask:
        """Return the pixels whose opacity changed. The model would explain a fade as a change of gain."""
        if self.has_alpha and not self.model.is_exact:
            return comparison.pair.find_opacity_changes()
        return np.zeros(comparison.pair.filters.shape, bool)

    def _find_significant(self, comparison: Comparison) -> Mask:
        parameters, filters = self.parameters, comparison.pair.filters
        mask = np.zeros(filters.shape, bool)
        for scale in SCALES:
            z_square = comparison.get_squared_z_score(scale)
            if not (seeds := z_square > self.get_peak_z_score(scale) ** 2).any():
                continue
            eligible = find_eligible(comparison, self.settings, scale)
            radius = int(2 * scale) + 1
            region = filters.dilate(seeds & eligible, radius + 1) & eligible
            region &= z_square > (parameters.outline_z_score * self.tail_factors[scale]) ** 2
            square = _reduce_minimum(residuals.get_square(scale) for residuals in comparison.residuals)
            peak = filters.dilate(square, radius)
            factor = filters.reduction_factor
            wide_peak = filters.reduced.dilate(
                peak[:, ::factor, ::factor], (parameters.support_radius - radius) / factor
            )
            region &= square >= 0.25 * peak  # The outline is at half maximum.
            region &= square >= filters.expand(parameters.halo_fraction**2 * wide_peak)
            mask |= region
        return mask

    def _get_min_support(self) -> float:
        constant, snr_factor, _ = self.parameters.support_terms
        return constant + snr_factor / math.sqrt(self.model.directions[0].median_square)

    def _find_salient(self, comparison: Comparison) -> Mask:
        parameters, filters = self.parameters, comparison.pair.filters
        relative_square = _reduce_maximum(
            each.get_square(FINE_SCALE) / each.direction.median_whitened_square
            for each in comparison.residuals
        )
        is_supported = self._find_support(comparison, relative_square)
        if not is_supported.any():
            return is_supported
        eligible = find_eligible(comparison, self.settings, FINE_SCALE)
        evidence = self._compute_evidence(comparison, relative_square)
        evidence *= eligible
        fine, wide = (filters.smooth(evidence, scale) for scale in parameters.salience_scales)
        if filters.valid is not None:
            wide *= filters.compute_coverage(WIDE_SCALE) ** (2 * parameters.coverage_exponent)
        mask = (fine * wide > parameters.salience_threshold**2) & eligible
        return np.asarray(mask & filters.dilate(mask & is_supported, parameters.support_radius))

    def _find_support(self, comparison: Comparison, relative_square: Array) -> Mask:
        """Return where the variance model cannot explain the residual. It explains highlights and stars."""
        parameters = self.parameters
        required = np.sqrt(relative_square) * parameters.support_terms[2] + self._get_min_support()
        required = np.square(required.clip(0, parameters.peak_z_scores[1]))
        supports = [
            np.maximum(each.compute_squared_support(), each.compute_squared_z_score(WIDE_SCALE))
            for each in comparison.residuals
        ]
        is_supported: Mask = _reduce_maximum(supports) > required
        is_supported &= _reduce_minimum(supports) > parameters.reverse_support_fraction**2 * required
        return is_supported

    def _compute_evidence(self, comparison: Comparison, relative_square: Array) -> Array:
        """Return the geometric mean of each residual's rarity and effect size."""
        parameters, directions = self.parameters, comparison.residuals
        squares = (
            _reduce_maximum(each.compute_squared_z_score(FINE_SCALE) for each in directions),
            relative_square,
            _reduce_maximum(self._compute_unshifted_square(each, comparison) for each in directions),
        )
        terms = zip(parameters.rarity_weights, squares, strict=True)
        rarity = reduce(np.add, (weight * compute_logarithm(0.25 * square + 1) for weight, square in terms))
        effect_square = _reduce_maximum(compute_mean_square(each.smoothed) for each in directions)
        return np.asarray(np.sqrt(rarity * compute_logarithm(parameters.effect_gain * effect_square + 1)))

    def _compute_unshifted_square(self, residuals: Residuals, comparison: Comparison) -> Array:
        """Return the target's squared distance from the local range of its prediction, over the median."""
        filters, radius = comparison.pair.filters, self.parameters.shift_radius
        observed = comparison.pair.images[residuals.direction.predictor.target_index].smoothed
        predicted = observed - residuals.smoothed
        nearest = np.maximum(observed, filters.erode(predicted, radius))
        np.minimum(nearest, filters.dilate(predicted, radius), out=nearest)
        return np.asarray(compute_mean_square(observed - nearest) / residuals.direction.median_square)

    def _remove_margins(self, mask: Mask, comparison: Comparison) -> Mask:
        """Remove the pixels that smoothing added around a strong change."""
        parameters, filters = self.parameters, comparison.pair.filters
        amplitudes, deviations = [], []
        for scale in (PIXEL_SCALE, FINE_SCALE):
            amplitudes.append(
                np.sqrt(_reduce_maximum(each.get_square(scale) for each in comparison.residuals))
            )
            deviations.append(
                np.sqrt(_reduce_minimum(each.get_variance(scale) for each in comparison.residuals))
            )
        upper_bound = np.minimum(amplitudes[0] + 2 * deviations[0], amplitudes[1] + 2 * deviations[1])
        # Smoothing lowers the amplitude of a thin structure, so single pixels count too.
        lower_bound = np.maximum(amplitudes[1], 0.8 * (amplitudes[0] - 2 * deviations[0]))
        peak = filters.dilate(lower_bound, parameters.edge_radius)
        is_distinct = comparison.get_squared_z_score(PIXEL_SCALE) > parameters.peak_z_scores[2] ** 2
        kept = mask & (is_distinct | (upper_bound >= parameters.edge_fraction * peak))
        # Smoothing rounds corners, whose pixels are restored if they are distinct on their own.
        is_corner = is_distinct & (amplitudes[0] >= parameters.edge_fraction * peak) & filters.dilate(kept, 1)
        kept |= is_corner & find_eligible(comparison, self.settings, PIXEL_SCALE)
        closed = filters.erode(filters.dilate(kept, parameters.hole_radius), parameters.hole_radius)
        is_hole = mask & closed & (peak < parameters.max_hole_z_score * deviations[0])
        return np.asarray(kept | is_hole)
