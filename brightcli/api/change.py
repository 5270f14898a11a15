"""Change detection on arrays."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from brightcli.api.arrays import ArrayLayout
from brightcli.api.messages import issue_warnings
from brightcli.api.results import MapResult, MaskResult
from brightcli.blocks import Array, Source, collect_blocks
from brightcli.engine.change.detect import detect as detect_changes
from brightcli.engine.change.fusion import fuse as fuse_maps
from brightcli.engine.change.histogram import EmpiricalCdf
from brightcli.engine.change.maps import PValueMap, to_p_value_map
from brightcli.engine.change.subtract import subtract as subtract_sources
from brightcli.engine.change.threshold import DetectionResult
from brightcli.engine.change.threshold import threshold as threshold_map
from brightcli.engine.registration.alignment import AlignedPair, align_pair
from brightcli.errors import require
from brightcli.reports.maps import measure_map
from brightcli.reports.masks import Measurement, describe_threshold_settings, measure_detection
from brightcli.reports.regions import compute_region_columns
from brightcli.settings import (
    DEFAULT_FDR,
    FuseSettings,
    PairSettings,
    SubtractSettings,
    Tail,
    ThresholdSettings,
    TransformKind,
    Window,
    validate_levels,
)
from brightcli.spatial.calibration import PixelCalibration
from brightcli.spatial.spacing import Spacing

type Bootstrap = ArrayLike | Literal["auto", "none"]


def subtract(
    before: ArrayLike,
    after: ArrayLike,
    *,
    channel_axis: int | None = None,
    mask: ArrayLike | None = None,
    bootstrap: Bootstrap = "auto",
    tail: Tail = "both",
    smooth: float | None = None,
    align: bool | None = None,
    transform: TransformKind | None = None,
    min_change: float = 0.0,
    difference: bool = False,
    per_channel: bool = False,
    paper: bool = False,
    bins: int | None = None,
    spacing: float | Sequence[float] | None = None,
) -> MapResult:
    """Compute a p-value for each pixel under the null hypothesis of no change.

    A pixel's p-value is the fraction of unchanged pixels whose pair of intensities is at least as rare, so
    the map is uniform where nothing changed.

    Args:
        before: An image (y, x) or a volume (z, y, x). NaN, infinite and masked values are invalid.
        after: The later image. If its spatial shape differs, it must be possible to register it.
        channel_axis: The axis of the channels, if the arrays have one.
        mask: Nonzero where pixels are compared.
        bootstrap: The training pixels: "auto" for those found unchanged, "none" for all, or an array
            that is nonzero on them.
        tail: "both", or "brighter" or "darker" to test only that direction of change in `after`.
        smooth: The sigma, in pixels, of a Gaussian filter applied to both images first.
        align: Whether to correct a misalignment that is clearly present. By default it is corrected,
            except with `paper` and in rendered images.
        transform: The most general correction allowed: "shift", "rigid", "affine" or "perspective".
        min_change: A smaller absolute difference, in the units of `after`, is no change.
        difference: Also return `after` minus its prediction.
        per_channel: Return one map for each channel.
        paper: Use the published algorithm.
        bins: With `paper`, the number of equal bins on each axis of the scattergram.
        spacing: The pixel size along each axis, so that filters reach equally far along all of them.

    Raises:
        BrightcliError: A parameter is invalid, the shapes differ, or an image is constant.
    """
    layout = ArrayLayout.from_arrays(before, after, channel_axis=channel_axis)
    use_bootstrap, bootstrap_source = _resolve_bootstrap(bootstrap, layout)
    settings = SubtractSettings(
        bootstrap=use_bootstrap,
        tail=tail,
        smooth=smooth,
        align=align,
        transform=transform,
        min_change=min_change,
        per_channel=per_channel,
        paper=paper,
        bins=bins,
    )
    require(not (paper and difference), "difference requires the default method: paper predicts no image")
    mask_source = layout.to_mask_source(mask, "mask")
    pixel_spacing = _create_calibration(spacing, "unit", layout).spacing
    sources = layout.to_source(before, "before"), layout.to_source(after, "after")
    pair = align_pair(*sources, settings, mask=mask_source, spacing=pixel_spacing)
    p_value_map = subtract_sources(
        pair.before, pair.after, settings, mask=mask_source, bootstrap=bootstrap_source, spacing=pixel_spacing
    )
    if not difference:
        p_value_map = replace(p_value_map, difference=None)
    reported_settings = _describe_pair_settings(settings, bootstrap, paper=paper)
    return _create_map_result(
        "subtract", reported_settings, p_value_map, layout, pair, keep_channels=per_channel
    )


def fuse(
    *maps: ArrayLike,
    channel_axis: int | None = None,
    mask: ArrayLike | None = None,
    window: Window | None = None,
    in_plane: bool = False,
    paper: bool = False,
) -> MapResult:
    """Combine the p-values of maps, channels and neighboring pixels into one calibrated map.

    Args:
        maps: Results of `subtract` or `fuse`, or arrays of p-values: `fuse(a, b)` or `fuse([a, b])`.
        channel_axis: The axis of the channels in maps that are arrays, if they have one.
        mask: Nonzero where pixels are combined.
        window: "cross", "none" or an odd side length; by default "cross" for one map and "none" for several.
        in_plane: In a volume, combine only neighbors in the same plane, that is, at the same z.
        paper: Use Fisher's method without calibration, which is valid only for independent p-values.

    Raises:
        BrightcliError: A parameter is invalid, the shapes differ, or a value is outside [0, 1].
    """
    arrays: Sequence[Any] = maps[0] if len(maps) == 1 and isinstance(maps[0], list | tuple) else maps
    require(len(arrays) > 0, "fuse needs at least one map")
    p_value_maps, layouts = zip(
        *(_convert_map(array, channel_axis, f"map {number}") for number, array in enumerate(arrays, 1)),
        strict=True,
    )
    settings = FuseSettings(window=window, paper=paper, in_plane=in_plane)
    fused_map = fuse_maps(p_value_maps, settings, mask=layouts[0].to_mask_source(mask, "mask"))
    map_count = sum(p_value_map.source.channel_count for p_value_map in p_value_maps)
    reported_settings = asdict(replace(settings, window=settings.resolve_window(map_count)))
    return _create_map_result("fuse", reported_settings, fused_map, layouts[0], None, keep_channels=False)


def threshold(
    map: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    level: float | Sequence[float] | None = None,
    fdr: float | None = None,
    split: bool = False,
    min_size: int = 1,
    min_width: float = 0,
    spacing: float | Sequence[float] | None = None,
    unit: str = "unit",
) -> MaskResult:
    """Flag the pixels whose p-value is at most a significance level, and measure their regions.

    At most one of `level`, `fdr` and `split` may be set. The default is `fdr=0.05`.

    Args:
        map: A result of `subtract` or `fuse`, or a 2-D or 3-D array of p-values.
        mask: Nonzero where pixels are tested.
        level: The significance level. Several each get a row in `volumes`, and the first makes the mask.
        fdr: The false discovery rate.
        split: Choose the level automatically, between changed and unchanged pixels.
        min_size: Regions with fewer pixels are removed.
        min_width: Regions that are nowhere this many pixels wide are removed.
        spacing: The pixel size in `unit`: one for all axes, or one for each axis of the array.
        unit: The unit of length of `spacing`.

    Raises:
        BrightcliError: A parameter is invalid, no pixel is valid, or a value is outside [0, 1].
    """
    p_value_map, layout = _convert_map(map, None, "map")
    levels = _convert_levels(level)
    settings = ThresholdSettings(
        level=levels[0] if levels else None, fdr=fdr, split=split, min_size=min_size, min_width=min_width
    )
    calibration = _create_calibration(spacing, unit, layout)
    detection = threshold_map(p_value_map, settings, mask=layout.to_mask_source(mask, "mask"))
    measurement = measure_detection(detection, settings, levels, calibration)
    reported_settings = describe_threshold_settings(settings, levels, fdr=DEFAULT_FDR)
    return _create_mask_result("threshold", reported_settings, detection, measurement, calibration, layout)


def detect(
    before: ArrayLike,
    after: ArrayLike,
    *,
    channel_axis: int | None = None,
    mask: ArrayLike | None = None,
    bootstrap: Bootstrap = "auto",
    tail: Tail = "both",
    smooth: float | None = None,
    align: bool | None = None,
    transform: TransformKind | None = None,
    min_change: float = 0.0,
    difference: bool = False,
    level: float | Sequence[float] | None = None,
    fdr: float | None = None,
    split: bool = False,
    min_size: int = 1,
    min_width: float = 0,
    spacing: float | Sequence[float] | None = None,
    unit: str = "unit",
) -> MaskResult:
    """Find and measure the regions that changed between two images. If none did, the mask is empty.

    The parameters are those of `subtract` and `threshold`, but the default rule is `split`. A region's
    `mean_change` is `after` minus its prediction from `before`, in the units of `after`.

    Raises:
        BrightcliError: A parameter is invalid, the shapes differ, or an image is constant.
    """
    layout = ArrayLayout.from_arrays(before, after, channel_axis=channel_axis)
    use_bootstrap, bootstrap_source = _resolve_bootstrap(bootstrap, layout)
    pair_settings = PairSettings(
        bootstrap=use_bootstrap,
        tail=tail,
        smooth=smooth,
        align=align,
        transform=transform,
        min_change=min_change,
    )
    levels = _convert_levels(level)
    threshold_settings = ThresholdSettings(
        level=levels[0] if levels else None, fdr=fdr, split=split, min_size=min_size, min_width=min_width
    )
    calibration = _create_calibration(spacing, unit, layout)
    mask_source = layout.to_mask_source(mask, "mask")
    sources = layout.to_source(before, "before"), layout.to_source(after, "after")
    pair = align_pair(*sources, pair_settings, mask=mask_source, spacing=calibration.spacing)
    detection = detect_changes(
        pair.before,
        pair.after,
        pair_settings,
        threshold_settings,
        mask=mask_source,
        bootstrap=bootstrap_source,
        spacing=calibration.spacing,
    )
    if not difference:
        detection = replace(detection, map=replace(detection.map, difference=None))
    measurement = measure_detection(detection, threshold_settings, levels, calibration, pair=pair)
    warnings = detection.warnings + pair.list_warnings(measurement.compared_fraction)
    detection = replace(detection, warnings=warnings)
    reported_settings = _describe_pair_settings(pair_settings, bootstrap)
    reported_settings |= describe_threshold_settings(threshold_settings, levels, split=True)
    return _create_mask_result("detect", reported_settings, detection, measurement, calibration, layout)


def _convert_levels(level: float | Sequence[float] | None) -> tuple[float, ...]:
    if level is None:
        return ()
    levels = np.asarray(level, float)
    require(
        levels.ndim <= 1 and levels.size > 0, f"level must be a number or a nonempty sequence, got {level}"
    )
    return validate_levels(levels.ravel().tolist())


def _describe_pair_settings(
    settings: PairSettings, bootstrap: Bootstrap, *, paper: bool = False
) -> dict[str, object]:
    """Return `settings` as in a report, with "array" where the report has the path of a bootstrap mask."""
    if not isinstance(bootstrap, str):
        return asdict(settings) | {"bootstrap": "array"}
    return asdict(settings) | {"bootstrap": "none" if paper else bootstrap}


def _resolve_bootstrap(bootstrap: Bootstrap, layout: ArrayLayout) -> tuple[bool, Source | None]:
    """Return whether the model is fitted to a subset of the pixels, and that subset if it is given."""
    if not isinstance(bootstrap, str):
        return True, layout.to_mask_source(bootstrap, "bootstrap")
    require(bootstrap in ("auto", "none"), f'bootstrap must be "auto", "none" or an array, got {bootstrap!r}')
    return bootstrap == "auto", None


def _convert_map(values: ArrayLike, channel_axis: int | None, name: str) -> tuple[PValueMap, ArrayLayout]:
    """Return `values` as a map, and its layout. A `MapResult` supplies its channel axis and provenance."""
    provenance = None
    if isinstance(values, MapResult):
        channel_axis, provenance = values.channel_axis, values.provenance
    layout = ArrayLayout.from_arrays(values, channel_axis=channel_axis)
    return to_p_value_map(layout.to_source(values, name), provenance), layout


def _create_calibration(
    spacing: float | Sequence[float] | None, unit: str, layout: ArrayLayout
) -> PixelCalibration:
    if spacing is None:
        return PixelCalibration()
    sizes = np.atleast_1d(np.asarray(spacing, float)).tolist()
    axis_count = layout.spatial_axis_count
    require(
        len(sizes) in (1, axis_count) and all(0 < size < math.inf for size in sizes),
        f"spacing must be one positive size, or one for each of {axis_count} axes, got {spacing}",
    )
    return PixelCalibration(Spacing.from_xyz(sizes[::-1] * (axis_count // len(sizes)), unit))


def _collect_difference(p_value_map: PValueMap, layout: ArrayLayout) -> Array | None:
    if p_value_map.difference is None:
        return None
    return layout.to_image(collect_blocks(p_value_map.difference), masked=False)


def _create_map_result(
    command: str,
    settings: dict[str, object],
    p_value_map: PValueMap,
    layout: ArrayLayout,
    pair: AlignedPair | None,
    *,
    keep_channels: bool,
) -> MapResult:
    cdf = EmpiricalCdf()
    p_values = collect_blocks(p_value_map.source, cdf).fill_invalid(np.nan)
    statistics = measure_map(p_value_map, cdf, pair)
    warnings = p_value_map.warnings + (pair.list_warnings(statistics.compared_fraction) if pair else ())
    return MapResult(
        **vars(statistics),
        command=command,
        settings=settings,
        map=layout.to_array(p_values, keep_channels=keep_channels),
        difference=_collect_difference(p_value_map, layout),
        channel_axis=layout.channel_axis if keep_channels else None,
        provenance=p_value_map.provenance,
        warnings=issue_warnings(warnings),
    )


def _create_mask_result(
    command: str,
    settings: dict[str, object],
    detection: DetectionResult,
    measurement: Measurement,
    calibration: PixelCalibration,
    layout: ArrayLayout,
) -> MaskResult:
    labels = layout.to_array(collect_blocks(detection.regions.labels).data)
    return MaskResult(
        **vars(measurement),
        command=command,
        settings=settings,
        mask=labels > 0,
        labels=labels,
        map=layout.to_array(collect_blocks(detection.map.source).fill_invalid(np.nan)),
        difference=_collect_difference(detection.map, layout),
        table=compute_region_columns(detection.regions, slice(0, None), calibration, 0),
        warnings=issue_warnings(detection.warnings),
    )
