"""`detect`: from a pair to its changed regions, with no tuning."""

import math
from functools import partial

import numpy as np

from brightcli.blocks import (
    Array,
    ArraySource,
    Block,
    Box,
    Mask,
    Source,
    map_blocks,
    require_same_shape,
)
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.change.calibration import Calibration, TailParameters
from brightcli.engine.change.fitting import PairFit, fit_pair_model
from brightcli.engine.change.histogram import BIN_MAXIMA, PValueHistogram
from brightcli.engine.change.inputs import join_names, prepare_pair
from brightcli.engine.change.maps import MIN_P_VALUE
from brightcli.engine.change.model import FINE_SCALE, PIXEL_SCALE, WIDE_SCALE, Comparison
from brightcli.engine.change.segmentation import Segmenter, find_eligible
from brightcli.engine.change.significance import SPLIT_ERROR_RATE
from brightcli.engine.change.sparse_map import SparseMap
from brightcli.engine.change.statistics import compute_channel_mean
from brightcli.engine.change.threshold import (
    DetectionResult,
    create_result,
    require_level_if_basic,
    threshold,
)
from brightcli.engine.change.tiles import segment_tiles
from brightcli.engine.change.volume import Volume
from brightcli.engine.labeling import ChangeReader
from brightcli.settings import PairSettings, ThresholdSettings
from brightcli.spatial.spacing import Spacing
from brightcli.structures import internal_dataclass

# A flagged pixel is certain if its z-score exceeds the peak z-score by this factor, and otherwise marginal.
CERTAINTY_FACTOR = 1.25
# An unflagged pixel next to a region counts as changed above this z-score. It is marked by this p-value.
RIM_Z_SCORE, RIM_P_VALUE = 2.6, 0.999
# The uncertainty of an outline, as a fraction of its area.
OUTLINE_ERROR = 0.1
# The area that hot pixels and other specks can add to a mask, or that an undetected one can lack.
SPECK_PIXEL_COUNT = 12


def detect(
    before: Source,
    after: Source,
    settings: PairSettings,
    rule: ThresholdSettings,
    *,
    mask: Source | None = None,
    bootstrap: Source | None = None,
    spacing: Spacing | None = None,
) -> DetectionResult:
    """Find and measure the regions that changed. The arguments and errors are those of `subtract`.

    The result's map holds the p-values of the pooled z-scores. Unless `rule` sets a level or a false
    discovery rate, the mask is the segmentation, and exactly its pixels are at or below the result's level.
    """
    require_same_shape(before, bootstrap)
    require_level_if_basic(join_names(before, after), not settings.bootstrap and bootstrap is None, rule)
    pair = prepare_pair(before, after, mask, spacing).smooth(settings.smooth)
    fit = fit_pair_model(pair, settings, bootstrap)
    scale = _PValueScale.fit(fit)
    histogram = PValueHistogram()
    read_change: ChangeReader = partial(_read_change, fit.create_difference())
    has_rule = rule.level is not None or rule.fdr is not None
    if fit.sample.is_complete and bootstrap is None:
        flagged, p_values, valid_count = _map_sample(fit, scale, histogram)
    else:
        fit.comparison.release()
        flagged, p_values, valid_count = _map_tiles(fit, scale, histogram)
        read_change = read_change if has_rule else flagged.read_change
    volume = None if fit.provenance.basic else scale.estimate_volume(histogram, valid_count)
    p_value_map = fit.create_map(p_values)
    if has_rule:
        return threshold(p_value_map.materialize(), rule, read_change=read_change, volume=volume)
    level = scale.level if histogram.valid_pixels else 0.0
    return create_result(p_value_map, flagged, level, valid_count, volume, rule, read_change)


@internal_dataclass
class _PValueScale:
    """Assigns p-values so that the pixels at or below `level` are the segmentation.

    An unflagged pixel has the p-value of its pooled z-score among the inliers. From `level`, a flagged
    pixel's p-value falls with its z-score at the rate of the inliers' tail.
    """

    segmenter: Segmenter
    calibration: Calibration
    level: float

    @classmethod
    def fit(cls, fit: PairFit) -> _PValueScale:
        level = (
            0.0 if fit.provenance.basic else float(np.float32(SPLIT_ERROR_RATE / fit.pair.before.pixel_count))
        )
        z_scores = _compute_z_scores(fit.comparison, fit.segmenter)
        return cls(fit.segmenter, Calibration.fit(z_scores[fit.inliers], TailParameters(margin=1)), level)

    def compute_null_p_values(self, comparison: Comparison) -> Array:
        """Return the p-values [1, Z, Y, X] that apply to unflagged pixels."""
        p_values = self.calibration.compute_p_values(_compute_z_scores(comparison, self.segmenter))
        return np.asarray(np.maximum(p_values, np.float32(1.02 * self.level))[None])

    def compute_flagged_p_values(self, comparison: Comparison, mask: Mask) -> Array:
        """Return [1, Z, Y, X]: the p-values in `mask`, `RIM_P_VALUE` on its faint rim, and 1 elsewhere."""
        p_values = np.ones(mask.shape, np.float32)
        if self.level and self.segmenter.model.is_exact:
            p_values[mask] = MIN_P_VALUE
        elif self.level and mask.any():
            is_faint = comparison.get_squared_z_score(PIXEL_SCALE) > RIM_Z_SCORE**2
            is_faint &= find_eligible(comparison, self.segmenter.settings, PIXEL_SCALE)
            p_values[is_faint & comparison.pair.filters.dilate(mask, 1)] = RIM_P_VALUE
            p_values[mask] = self._convert(_compute_z_scores(comparison, self.segmenter)[mask])
        return p_values[None]

    def estimate_volume(self, histogram: PValueHistogram, valid_count: int) -> Volume:
        """Return the count of flagged and rim pixels, with an interval that spans the marginal ones."""
        count = histogram.valid_pixels
        if self.segmenter.model.is_exact:
            return Volume(count, (count, count))
        z_score = CERTAINTY_FACTOR * self.segmenter.get_peak_z_score(FINE_SCALE)
        certain_level = self._convert(np.array([z_score], np.float32))[0]
        marginal_count = int(histogram.counts[certain_level < BIN_MAXIMA].sum())
        error = marginal_count + OUTLINE_ERROR * count + SPECK_PIXEL_COUNT
        return Volume(count, (max(math.floor(count - error), 0), min(math.ceil(count + error), valid_count)))

    def _convert(self, z_scores: Array) -> Array:
        peak = np.array([self.segmenter.get_peak_z_score(FINE_SCALE)], np.float32)
        ratios = self.calibration.compute_p_values(z_scores) / self.calibration.compute_p_values(peak)
        return np.asarray(np.clip(ratios * np.float32(self.level), MIN_P_VALUE, np.float32(self.level)))


def _compute_z_scores(comparison: Comparison, segmenter: Segmenter) -> Array:
    if segmenter.model.is_exact:
        return np.zeros(comparison.pair.filters.shape, np.float32)
    fine, wide = (
        comparison.get_squared_z_score(scale) * find_eligible(comparison, segmenter.settings, scale)
        for scale in (FINE_SCALE, WIDE_SCALE)
    )
    return np.asarray(np.sqrt(np.maximum(fine, wide)))


def _map_sample(fit: PairFit, scale: _PValueScale, histogram: PValueHistogram) -> tuple[Source, Source, int]:
    """Return the flagged p-values, the whole map and the valid count of an image that is its own sample."""
    flagged = scale.compute_flagged_p_values(fit.comparison, fit.mask)
    histogram.add_values(flagged[flagged < 1])
    p_values = np.minimum(flagged, scale.compute_null_p_values(fit.comparison))
    source = ArraySource(
        p_values, None if fit.sample.valid is None else fit.sample.valid[None], fit.pair.before.name
    )
    return source, source, int(np.count_nonzero(fit.sample.core))


def _map_tiles(
    fit: PairFit, scale: _PValueScale, histogram: PValueHistogram
) -> tuple[SparseMap, Source, int]:
    """Return the same for any image, segmenting only the windows that have a candidate."""
    flagged, valid_count = segment_tiles(fit.pair, fit.segmenter, scale.compute_flagged_p_values, histogram)
    null_p_values = fit.map_comparisons(
        lambda _, comparison: scale.compute_null_p_values(comparison), fit.segmenter.halo
    )
    p_values = map_blocks(
        lambda _, first, second: Block(np.minimum(first.data, second.data), first.valid),
        null_p_values,
        flagged,
    )
    return flagged, p_values, valid_count


def _read_change(difference: Source, box: Box, flagged: Mask) -> Array:
    """Return the difference at the `flagged` pixels of `box`, averaged over the channels."""
    change = np.zeros(box.shape, np.float32)
    for part in box.split(to_shape_zyx((32, 256, 256) if box.shape[0] > 1 else (1, 512, 512))):
        slices = part.get_relative_slices(box)[1:]
        if flagged[slices].any():
            change[slices] = compute_channel_mean(difference.read(part).data)
    return np.asarray(change[flagged])
