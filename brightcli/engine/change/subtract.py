"""`subtract`: a calibrated p-value for each pixel of a pair."""

import zlib
from dataclasses import replace

import numpy as np

from brightcli.blocks import (
    Array,
    ArraySource,
    Block,
    Box,
    Source,
    intersect_valid_masks,
    map_blocks,
    require_same_shape,
)
from brightcli.engine.change.calibration import Calibration
from brightcli.engine.change.dither import generate_dither
from brightcli.engine.change.fitting import PairFit, fit_pair_model, measure_excluded_fraction
from brightcli.engine.change.inputs import Pair, prepare_pair
from brightcli.engine.change.maps import MIN_P_VALUE, PValueMap
from brightcli.engine.change.model import PIXEL_SCALE, Comparison
from brightcli.engine.change.scattergram import Scattergram, ScattergramParameters
from brightcli.engine.change.segmentation import find_eligible
from brightcli.engine.change.statistics import compute_channel_mean
from brightcli.errors import Parameter, ShapeMismatchError
from brightcli.provenance import Provenance
from brightcli.settings import FuseSettings, PairSettings, SubtractSettings
from brightcli.spatial.spacing import Spacing
from brightcli.structures import internal_dataclass


def subtract(
    before: Source,
    after: Source,
    settings: SubtractSettings,
    *,
    mask: Source | None = None,
    bootstrap: Source | None = None,
    spacing: Spacing | None = None,
) -> PValueMap:
    """Return for each pixel the fraction of unchanged pixels whose pair of intensities is at least as rare.

    Args:
        before: The earlier image.
        after: The later image, of the same spatial shape.
        settings: The options.
        mask: Nonzero where pixels are compared.
        bootstrap: Nonzero on the training pixels; by default they are selected as `settings` say.
        spacing: The pixel size, so that filters reach equally far along each axis.

    Raises:
        ShapeMismatchError: The spatial shapes differ, or channels that are compared one to one.
        DegenerateImageError: No pixel is valid, or an image is constant.
    """
    require_same_shape(before, bootstrap)
    by_channel = settings.per_channel or settings.paper
    pair = prepare_pair(before, after, mask, spacing, keep_channels=settings.per_channel)
    if not by_channel:
        return _compute_map(pair.smooth(settings.smooth), settings, bootstrap)
    if pair.before.channel_count != pair.after.channel_count:
        option = Parameter("per_channel" if settings.per_channel else "paper", True)
        raise ShapeMismatchError(
            t"{before.name} has {before.channel_count} channels but {after.name} has {after.channel_count}, "
            t"and {option} compares them one to one"
        )
    pairs = (
        pair.select_channel(channel).smooth(settings.smooth) for channel in range(pair.before.channel_count)
    )
    maps = [
        (_compute_paper_map if settings.paper else _compute_map)(each, settings, bootstrap) for each in pairs
    ]
    if len(maps) == 1:
        return maps[0]
    if not settings.per_channel:
        from brightcli.engine.change.fusion import fuse

        return fuse(maps, FuseSettings(paper=True))
    differences = [each.difference for each in maps if each.difference]
    return replace(
        max(maps, key=lambda each: (each.provenance.related, each.excluded_fraction)),
        source=_stack_channels([each.source for each in maps]),
        difference=_stack_channels(differences) if differences else None,
        detection_limit=None if settings.paper else min(each.detection_limit or 0 for each in maps),
    )


@internal_dataclass
class _PixelScorer:
    """Scores pixels by the scattergram of each whitened channel, or of their sum for a one-sided test."""

    settings: PairSettings
    seed: int
    scattergrams: tuple[Scattergram, ...] = ()

    def compute_axes(self, box: Box, comparison: Comparison) -> tuple[Array, Array]:
        """Return the predicted intensity [Z, Y, X] and the standardized residuals [C, Z, Y, X]."""
        residuals = comparison.residuals[0]
        target = comparison.pair.images[residuals.direction.predictor.target_index]
        intensities = compute_channel_mean(target.values - residuals.values)
        values = residuals.whitened
        if self.settings.tail != "both":
            sign = 1 if self.settings.tail == "brighter" else -1
            values = comparison.channel_residual.mean(axis=0, keepdims=True) * sign
        # Dither replaces the rounding error, and all of the noise where clipping or fill has removed it.
        dither = generate_dither(self.seed, box, len(values))
        standardized = dither * np.float32(np.sqrt(comparison.model.variance_floor / 2))
        standardized += values
        standardized /= np.sqrt(residuals.compute_image_variance())
        np.copyto(standardized, dither, where=values == 0)
        return intensities, standardized

    def compute_scores(self, intensities: Array, standardized: Array) -> Array:
        """Return each pixel's score, which is higher the rarer its cell is."""
        first, *others = (
            scattergram.compute_scores(intensities, values)
            for scattergram, values in zip(self.scattergrams, standardized, strict=True)
        )
        return np.asarray(np.sqrt(sum(map(np.square, others), np.square(first)))) if others else first


def _compute_map(pair: Pair, settings: PairSettings, bootstrap: Source | None) -> PValueMap:
    fit = fit_pair_model(pair, settings, bootstrap)
    model = fit.segmenter.model
    if model.is_exact:  # With no noise, a difference cannot occur by chance.

        def mark_differences(_: Box, comparison: Comparison) -> Array:
            mask = fit.segmenter.find_mask(comparison)
            return np.where(mask, np.float32(MIN_P_VALUE), np.float32(1))[None]

        return fit.create_map(fit.map_comparisons(mark_differences, (0, 0, 0)))

    scorer, sample_scores = _fit_scorer(fit, settings)
    calibration = Calibration.fit(sample_scores[fit.inliers])
    # With one channel, a single table leads from a cell to its p-value.
    calibrated = replace(
        scorer.scattergrams[0], scores=calibration.compute_p_values(scorer.scattergrams[0].scores)
    )
    two_sided = replace(settings, tail="both")

    def apply_limits(p_values: Array, comparison: Comparison) -> Array:
        if settings.min_change:
            p_values[~find_eligible(comparison, two_sided, PIXEL_SCALE)] = 1
        if pair.has_alpha:
            p_values[fit.segmenter.find_opacity_changes(comparison)] = MIN_P_VALUE
        return p_values[None]

    def compute_p_values(box: Box, comparison: Comparison) -> Array:
        intensities, standardized = scorer.compute_axes(box, comparison)
        if len(standardized) == 1:
            return apply_limits(calibrated.compute_scores(intensities, standardized[0]), comparison)
        return apply_limits(
            calibration.compute_p_values(scorer.compute_scores(intensities, standardized)), comparison
        )

    if fit.sample.is_complete and bootstrap is None:
        valid = None if fit.sample.valid is None else fit.sample.valid[None]
        return fit.create_map(
            ArraySource(
                apply_limits(calibration.compute_p_values(sample_scores), fit.comparison),
                valid,
                pair.before.name,
            )
        )
    fit.comparison.release()
    return fit.create_map(fit.map_comparisons(compute_p_values, model.halo))


def _fit_scorer(fit: PairFit, settings: PairSettings) -> tuple[_PixelScorer, Array]:
    """Return the scorer that is fitted to the inliers, and its scores of the whole sample."""
    # The seed differs between pairs, so that maps which are fused later have independent dither.
    points = fit.comparison.forward_residual[0].take(fit.sample.points)
    scorer = _PixelScorer(settings, zlib.crc32(points.tobytes()))
    intensities, standardized = scorer.compute_axes(Box.from_shape(fit.sample.shape), fit.comparison)
    inlier_intensities, is_one_sided = intensities[fit.inliers], settings.tail != "both"
    scattergrams = tuple(
        Scattergram.fit(inlier_intensities, values[fit.inliers], is_one_sided, ScattergramParameters())
        for values in standardized
    )
    scorer = replace(scorer, scattergrams=scattergrams)
    return scorer, scorer.compute_scores(intensities, standardized)


def _compute_paper_map(pair: Pair, settings: SubtractSettings, bootstrap: Source | None) -> PValueMap:
    from brightcli.engine.change.paper import compute_paper_map

    source, count = compute_paper_map(pair, settings.tail, settings.bins, bootstrap)
    provenance = Provenance(basic=bootstrap is None, learnt_from=count, calibrated=False)
    excluded_fraction = measure_excluded_fraction(pair, bootstrap) if bootstrap else 0.0
    return PValueMap(source, provenance, excluded_fraction)


def _stack_channels(sources: list[Source]) -> Source:
    def stack_blocks(_: Box, *blocks: Block) -> Block:
        return Block(np.concatenate([block.data for block in blocks]), intersect_valid_masks(*blocks))

    return map_blocks(stack_blocks, *sources, channel_count=len(sources))
