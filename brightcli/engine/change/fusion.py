"""`fuse`: Fisher's method, with a null distribution that is measured on the maps' background."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from brightcli.blocks import (
    Array,
    Block,
    Box,
    Mask,
    Source,
    apply_mask,
    intersect_valid_masks,
    map_blocks,
    require_same_shape,
)
from brightcli.engine.change.calibration import Calibration
from brightcli.engine.change.filters import FilterGeometry
from brightcli.engine.change.foreground import Foreground, JointHistogram
from brightcli.engine.change.histogram import PValueHistogram
from brightcli.engine.change.inputs import create_no_valid_pixel_error
from brightcli.engine.change.maps import MIN_P_VALUE, PValueMap
from brightcli.engine.change.statistics import compute_logarithm
from brightcli.engine.change.training import TrainingSample
from brightcli.engine.change.windows import Neighborhood, list_neighborhoods
from brightcli.provenance import Provenance
from brightcli.settings import FuseSettings, Window

# Up to this many factors, summing the series costs less than importing SciPy.
_MAX_SERIES_LENGTH = 64
# Beyond this statistic the series would overflow, and the p-value is below the range of float32.
_MAX_STATISTIC = 1000


def fuse(maps: Sequence[PValueMap], settings: FuseSettings, *, mask: Source | None = None) -> PValueMap:
    """Combine `maps`, their channels and each pixel's neighborhood into one single-channel map.

    Unless `settings.paper` is set, the result is uniform where nothing changed, even for correlated noise.

    Raises:
        ShapeMismatchError: The spatial shapes differ.
        DegenerateImageError: No pixel is valid in all maps.
    """
    sources = [apply_mask(maps[0].source, mask), *(each.source for each in maps[1:])]
    require_same_shape(*sources, mask)
    spatial_shape = sources[0].spatial_shape
    map_count = sum(source.channel_count for source in sources)
    window = settings.resolve_window(map_count)
    neighborhood = Neighborhood.from_window(window, spatial_shape, settings.in_plane)
    provenance = _combine_provenance(maps, window if any(neighborhood.radii) else None, settings.in_plane)
    warnings = tuple(warning for each in maps for warning in each.warnings)
    sample = TrainingSample.read(sources, FilterGeometry(spatial_shape), min_margins=neighborhood.radii)
    if not sample.core.any():
        raise create_no_valid_pixel_error(mask, *sources)
    statistics = map_blocks(_sum_statistics, *sources)

    if settings.paper:

        def combine_block(_: Box, block: Block) -> Block:
            counts = _count_factors(block, neighborhood) * map_count
            return Block(combine_p_values(neighborhood.sum_values(block.data), counts), block.valid)

        source = map_blocks(combine_block, statistics, halo=neighborhood.radii)
        return PValueMap(source, replace(provenance, calibrated=False), warnings=warnings)

    background = _find_background(sample, provenance)
    scores = _compute_scores(
        _sum_statistics(Box.from_shape(sample.shape), *sample.blocks), neighborhood, map_count
    )
    calibration = Calibration.fit(scores[0][background])
    if provenance.calibrated:
        calibration = _bound_calibration(calibration, neighborhood.size * map_count)

    def calibrate_block(_: Box, block: Block) -> Block:
        return Block(
            calibration.compute_p_values(_compute_scores(block, neighborhood, map_count)), block.valid
        )

    count = int(np.count_nonzero(background))
    return PValueMap(
        map_blocks(calibrate_block, statistics, halo=neighborhood.radii),
        replace(provenance, learnt_from=count, calibrated=True),
        excluded_fraction=1 - count / int(np.count_nonzero(sample.core)),
        warnings=warnings,
    )


def combine_p_values(statistics: Array, counts: Array) -> Array:
    """Return the probability that the product of `counts` uniform values is below exp(-`statistics`)."""
    statistics = statistics.astype(np.float64)
    max_count = int(counts.max())
    if max_count > _MAX_SERIES_LENGTH:
        from scipy.special import gammaincc

        p_values = gammaincc(np.maximum(counts, 1), statistics)
    else:
        np.minimum(statistics, _MAX_STATISTIC, out=statistics)
        series, min_count = np.ones_like(statistics), int(counts.min())
        for term in range(max_count - 1, 0, -1):
            series *= statistics
            series *= 1 / term if term < min_count else (term < counts) / term
            series += 1
        p_values = series * np.exp(-statistics)
    return np.asarray(np.clip(p_values, MIN_P_VALUE, 1), np.float32)


def _find_background(sample: TrainingSample, provenance: Provenance) -> Mask:
    p_values = np.concatenate([block.fill_invalid(1) for block in sample.blocks])
    foreground, histogram = (
        Foreground(sample.geometry, provenance.calibrated),
        JointHistogram(PValueHistogram()),
    )
    value_bins, bins = foreground.find_bins(
        Block(p_values, None if sample.valid is None else sample.valid[None])
    )
    block = Block(np.concatenate([value_bins, bins[None]]), sample.core[None])
    histogram.merge_result(histogram.process_block(Box.from_shape(sample.shape), block))
    is_sampled = not sample.is_complete and provenance.learnt_from > 0
    return np.asarray(sample.core & (bins < foreground.fit(histogram.counts, is_sampled).first_bin))


def _combine_provenance(maps: Sequence[PValueMap], window: Window | None, in_plane: bool) -> Provenance:
    def measure_width(provenance: Provenance) -> int:
        return sum(max(each.radii) for each in list_neighborhoods(provenance, maps[0].source.spatial_shape))

    records = [each.provenance for each in maps]
    widest = max(records, key=measure_width)
    added = (window,) if window else ()
    return Provenance(
        basic=any(record.basic for record in records),
        windows=widest.windows + (() if in_plane else added),
        in_plane_windows=widest.in_plane_windows + (added if in_plane else ()),
        learnt_from=min(record.learnt_from for record in records),
        calibrated=all(record.calibrated for record in records),
        related=all(record.related for record in records),
    )


def _sum_statistics(_: Box, *blocks: Block) -> Block:
    """Return -ln of the product over all maps and channels; 0 at invalid pixels."""
    valid = intersect_valid_masks(*blocks)
    first, *others = (channel for block in blocks for channel in block.fill_invalid(1))
    total = compute_logarithm(first)
    for channel in others:
        total += compute_logarithm(channel)
    np.negative(total, out=total)
    return Block(total[None] if valid is None else total * valid, valid)


def _count_factors(block: Block, neighborhood: Neighborhood) -> Array:
    weights = np.ones(block.data.shape, np.float32) if block.valid is None else block.valid.astype(np.float32)
    return neighborhood.sum_values(weights).astype(np.int32)


def _compute_scores(statistics: Block, neighborhood: Neighborhood, map_count: int) -> Array:
    """Return 2 sqrt(sum of the statistics), which has a spread of about 1 for any count of factors.

    The score of an incomplete neighborhood is shifted to the mean of a complete one.
    """
    scores = neighborhood.sum_values(4 * statistics.data)
    np.sqrt(scores, out=scores)
    if statistics.valid is None:
        indices, counts = _find_border_neighborhoods(scores.shape, neighborhood)
    else:
        indices, counts = _find_incomplete_neighborhoods(statistics, neighborhood)
    shifts = math.sqrt(4 * neighborhood.size * map_count - 1) - np.sqrt(4 * map_count * counts - 1)
    flattened = scores.reshape(-1)
    flattened[indices] += shifts * (flattened[indices] > 0)
    return scores


def _find_incomplete_neighborhoods(block: Block, neighborhood: Neighborhood) -> tuple[Array, Array]:
    counts = _count_factors(block, neighborhood).ravel()
    indices = np.flatnonzero(counts < neighborhood.size)
    return indices, np.maximum(counts[indices], 1)


@lru_cache(maxsize=8)
def _find_border_neighborhoods(shape: tuple[int, ...], neighborhood: Neighborhood) -> tuple[Array, Array]:
    return _find_incomplete_neighborhoods(Block(np.empty(shape, bool)), neighborhood)


def _bound_calibration(calibration: Calibration, factor_count: int) -> Calibration:
    """Limit the p-values to the range between independent and identical factors.

    A map in which every pixel is unusual, or none is, then does not become uniform.
    """
    statistics = np.square(np.maximum(calibration.scores, 0), dtype=np.float64) / 4
    identical = np.exp(-statistics / factor_count)
    if factor_count == 1:
        return Calibration.from_table(calibration.offset, identical)
    independent = combine_p_values(statistics[::16], np.array(factor_count)).repeat(16)
    lower = np.minimum(independent, identical) / 2
    # Mattner's bound on the geometric mean of p-values holds under any dependence.
    table = np.clip(calibration.table[: len(lower)], lower, np.maximum(math.e * identical, lower))
    return Calibration.from_table(calibration.offset, np.where(statistics > 0, table, 1))
