"""`threshold`: from a map to a mask, regions and a volume."""

from dataclasses import replace

import numpy as np

from brightcli.blocks import Array, Source, apply_mask, require_same_shape, scan_blocks
from brightcli.engine.change.histogram import BIN_MAXIMA, PValueHistogram
from brightcli.engine.change.inputs import create_no_valid_pixel_error
from brightcli.engine.change.maps import UNRELATED_MESSAGE, PValueMap, create_skipped_map
from brightcli.engine.change.significance import find_empirical_fdr_level, find_fdr_level, find_split_level
from brightcli.engine.change.volume import MapAnalysis, Volume, VolumeParameters, analyze_map
from brightcli.engine.labeling import ChangeReader, Regions, find_regions
from brightcli.errors import BrightcliError, BrightcliWarning, InconclusiveWarning, InterfaceText, Parameter
from brightcli.settings import DEFAULT_FDR, ThresholdSettings
from brightcli.structures import internal_dataclass

# By default, a map is tested within its foreground if less than this fraction of its change is significant.
MIN_FLAGGED_FRACTION = 0.6
_BASIC_MAP = t"a map made with {Parameter('paper', True)} or {Parameter('bootstrap', 'none')}"


@internal_dataclass
class DetectionResult:
    """The flagged regions of one frame.

    Attributes:
        map: The p-values.
        level: The pixels at or below it are flagged, unless their region is too small; 0 if none is
            significant.
        valid_pixels: The number of pixels that were tested.
        expected_false_pixels: The number of unchanged pixels that are expected at or below `level`.
        changed_pixels: The estimated number of changed pixels, flagged or not; None if the map gives none.
        changed_pixels_interval: Its 95% interval.
        regions: The flagged regions.
        warnings: An `InconclusiveWarning` among them means that an empty mask is no evidence of no change.
        is_level_set: False if only the pixels in the foreground of the map were tested.
    """

    map: PValueMap
    level: float
    valid_pixels: int
    expected_false_pixels: float
    changed_pixels: float | None
    changed_pixels_interval: tuple[float, float] | None
    regions: Regions
    warnings: tuple[BrightcliWarning, ...]
    is_level_set: bool = True


def threshold(
    p_value_map: PValueMap,
    settings: ThresholdSettings,
    *,
    mask: Source | None = None,
    read_change: ChangeReader | None = None,
    volume: Volume | None = None,
) -> DetectionResult:
    """Flag the pixels of a map by the rule in `settings`, and estimate how many changed.

    Args:
        p_value_map: A single-channel map.
        settings: The rule and the size filters.
        mask: Nonzero where pixels are tested.
        read_change: Supplies the signed change of flagged pixels.
        volume: An estimate to report in place of the map's own.

    Raises:
        BrightcliError: The map has several channels or no valid pixel, or it is basic and no level is set.
    """
    source, provenance = apply_mask(p_value_map.source, mask), p_value_map.provenance
    require_same_shape(source, mask)
    if source.channel_count > 1:
        remedy = InterfaceText("`brightcli fuse`", "`fuse`")
        message = t"holds {source.channel_count} maps, one for each channel; combine them with {remedy}"
        raise BrightcliError(message, source.name)
    require_level_if_basic(source.name, provenance.basic, settings)
    histogram = PValueHistogram()
    if volume or provenance.basic:
        analysis = MapAnalysis(volume)
        scan_blocks(source, histogram, label="counting")
    else:
        analysis = analyze_map(source, histogram, provenance, VolumeParameters())
    if not histogram.valid_pixels:
        raise create_no_valid_pixel_error(mask, source)
    level = _find_level(source, histogram, analysis.null_cdf, settings, provenance.calibrated)
    tested, tested_histogram = source, histogram
    if analysis.foreground and analysis.volume and provenance.learnt_from and not settings.rule_count:
        flagged_count = histogram.valid_pixels * float(histogram.compute_cdf(np.array(level)))
        if (
            analysis.volume.interval[0] > 0
            and flagged_count < MIN_FLAGGED_FRACTION * analysis.volume.pixel_count
        ):
            # The many unchanged pixels drown the change. Testing only the foreground restores the power.
            tested, tested_histogram = analysis.foreground.select_source(source), PValueHistogram()
            scan_blocks(tested, tested_histogram, label="counting")
            level = _find_level(tested, tested_histogram, analysis.null_cdf, settings, provenance.calibrated)
    p_value_map = replace(p_value_map, source=source)
    result = create_result(
        p_value_map, tested, level, histogram.valid_pixels, analysis.volume, settings, read_change
    )
    null_fraction = (
        level if provenance.calibrated or not level else np.interp(level, BIN_MAXIMA, analysis.null_cdf)
    )
    unchanged_count = max(tested_histogram.valid_pixels - (result.changed_pixels or 0), 0)
    return replace(
        result,
        expected_false_pixels=min(float(null_fraction) * unchanged_count, result.regions.flagged_pixels),
        is_level_set=tested is source,
        warnings=result.warnings + _check_conclusive(result, histogram),
    )


def _find_level(
    source: Source,
    histogram: PValueHistogram,
    null_cdf: Array,
    settings: ThresholdSettings,
    is_calibrated: bool,
) -> float:
    if settings.level is not None:
        return settings.level
    if settings.split:
        return find_split_level(histogram, null_cdf)
    rate = settings.fdr or DEFAULT_FDR
    return (
        find_fdr_level(source, histogram, rate)
        if is_calibrated
        else find_empirical_fdr_level(histogram, null_cdf, rate)
    )


def require_level_if_basic(name: str, is_basic: bool, settings: ThresholdSettings) -> None:
    """Raise `BrightcliError` for a basic map unless `settings` give a level: nothing in it is significant."""
    if is_basic and settings.level is None:
        raise BrightcliError(
            t"{_BASIC_MAP} is uniform whatever changed, so no pixel in it can be significant; "
            t"set {Parameter('level')} to flag the most unusual fraction, or select the training pixels",
            name,
        )


def create_result(
    p_value_map: PValueMap,
    flagged: Source,
    level: float,
    valid_count: int,
    volume: Volume | None,
    settings: ThresholdSettings,
    read_change: ChangeReader | None = None,
) -> DetectionResult:
    """Label the pixels at or below `level`, where `flagged` equals `p_value_map`, and return the result."""
    regions = find_regions(
        flagged, level, change=read_change, min_size=settings.min_size, min_width=settings.min_width
    )
    warnings = p_value_map.warnings
    if p_value_map.provenance.basic:
        warnings += (BrightcliWarning(t"changed_pixels is null: {_BASIC_MAP} is uniform whatever changed"),)
    unchanged_count = valid_count - (volume.pixel_count if volume else 0)
    return DetectionResult(
        p_value_map,
        level,
        valid_count,
        min(level * unchanged_count, regions.flagged_pixels),
        float(volume.pixel_count) if volume else None,
        (float(volume.interval[0]), float(volume.interval[1])) if volume else None,
        regions,
        warnings,
    )


def create_skipped_result(template: DetectionResult, reason: BrightcliWarning) -> DetectionResult:
    """Return an empty result like `template`, for a frame that could not be analyzed."""
    p_value_map = create_skipped_map(template.map, reason)
    volume = None if template.changed_pixels is None else Volume(0, (0, 0))
    # The reader is never called, but it gives the regions the same properties as those of `template`.
    read_change = None if template.regions.brighter_pixels is None else lambda *_: np.empty(0)
    return create_result(p_value_map, p_value_map.source, 0.0, 0, volume, ThresholdSettings(), read_change)


def _check_conclusive(result: DetectionResult, histogram: PValueHistogram) -> tuple[BrightcliWarning, ...]:
    """Return the reason, if any, why the mask may be empty although something changed."""
    name, resolution = result.map.source.name, result.map.resolution
    is_reported = any(isinstance(warning, InconclusiveWarning) for warning in result.warnings)
    if not result.map.provenance.related and not is_reported:
        return (InconclusiveWarning(UNRELATED_MESSAGE, name),)
    if result.level < resolution and histogram.counts[1.5 * resolution > BIN_MAXIMA].any():
        message = (
            f"the file stores no p-value below {resolution:.2g}, so changed pixels can go unflagged; use TIFF"
        )
        return (InconclusiveWarning(message, name),)
    if not result.level and result.changed_pixels_interval and result.changed_pixels_interval[0] > 0:
        remedy = t"try fuse first, {Parameter('level')}, or detect"
        return (
            InconclusiveWarning(
                t"the map shows change, but no pixel is significant on its own; {remedy}", name
            ),
        )
    return ()
