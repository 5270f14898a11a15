"""The outputs of `threshold` and `detect`: a mask, its regions in physical units, and the gate."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from brightcli.blocks import scan_blocks
from brightcli.commands.context import JobContext
from brightcli.commands.difference_output import DifferenceWriter
from brightcli.commands.map_writer import MapWriter
from brightcli.commands.roles import Output
from brightcli.engine.change.threshold import DetectionResult
from brightcli.engine.labeling import Regions
from brightcli.engine.registration.alignment import AlignedPair
from brightcli.errors import Parameter, require
from brightcli.formats import Image, ImageWriter
from brightcli.reports.masks import (
    FrameMeasurement,
    MaskResults,
    Measurement,
    add_measurements,
    describe_threshold_settings,
    measure_detection,
    to_frame_measurement,
)
from brightcli.reports.regions import write_regions
from brightcli.reports.report import GateResult
from brightcli.reports.text import format_count, format_percent
from brightcli.settings import ThresholdSettings
from brightcli.spatial.calibration import PixelCalibration
from brightcli.spatial.pixel_size import PixelSizeOption

_CSV_SUFFIXES = (".csv", ".txt", "")


@dataclass(frozen=True, kw_only=True)
class MaskSettings:
    """How a mask is made, measured and gated.

    Attributes:
        levels: The levels of the `volumes` table, of which the first is `threshold.level`.
        pixel_size: Overrides the spacing in the file.
        fail_above: The gate fails if any frame has a larger fraction of its valid pixels flagged.
        fail_regions: The gate fails if all frames together have more regions.
    """

    threshold: ThresholdSettings
    levels: tuple[float, ...] = ()
    pixel_size: PixelSizeOption | None = None
    fail_above: float | None = None
    fail_regions: int | None = None

    def __post_init__(self) -> None:
        require(
            self.fail_above is None or 0 <= self.fail_above < 1,
            t"{Parameter('fail_above')} must be a fraction below 1 (0.01 is 1%), got {self.fail_above}",
        )
        require(
            self.fail_regions is None or self.fail_regions >= 0,
            t"{Parameter('fail_regions')} must not be negative, got {self.fail_regions}",
        )


def describe_mask_settings(settings: MaskSettings, **default_rule: object) -> dict[str, object]:
    """Return `settings` for the report. `default_rule` applies if no thresholding rule is set."""
    return {
        **describe_threshold_settings(settings.threshold, settings.levels, **default_rule),
        "pixel_size": settings.pixel_size and settings.pixel_size.sizes,
        "unit": settings.pixel_size and settings.pixel_size.unit,
        "fail_above": settings.fail_above,
        "fail_regions": settings.fail_regions,
    }


def resolve_calibration(context: JobContext, grid_image: Image, settings: MaskSettings) -> PixelCalibration:
    """Return the calibration from `--pixel-size` if that is set, and otherwise from `grid_image`."""
    if settings.pixel_size:
        spacing = settings.pixel_size.to_spacing(grid_image.spatial_shape[0], grid_image.name)
        return PixelCalibration(spacing, grid_image.georeference)
    context.add_warnings([grid_image.spacing_warning])
    georeference = grid_image.georeference
    compute_pixel_areas = georeference.compute_pixel_areas if georeference else None
    return PixelCalibration(grid_image.spacing, georeference, compute_pixel_areas)


def evaluate_gate(
    frames: Sequence[FrameMeasurement], settings: MaskSettings, obstacles: Sequence[str] = ()
) -> GateResult:
    """Compare all frames with the limits of the gate in `settings`. Any of `obstacles` fails it."""
    max_fraction, max_count = settings.fail_above, settings.fail_regions
    if max_fraction is None and max_count is None:
        return GateResult()
    fraction = max(frame.flagged_fraction for frame in frames)
    region_count = sum(frame.region_count for frame in frames)
    reasons = list(obstacles)
    if max_fraction is not None and fraction > max_fraction:
        reasons.append(
            f"{format_percent(fraction)} of the pixels flagged, over --fail-above {max_fraction:g}"
        )
    if max_count is not None and region_count > max_count:
        reasons.append(f"{format_count(region_count, 'region')} found, over --fail-regions {max_count}")
    return GateResult(not reasons, "; ".join(reasons) or None)


def write_masks(
    context: JobContext,
    grid_image: Image,
    detections: Iterable[tuple[DetectionResult, AlignedPair | None]],
    settings: MaskSettings,
    reported_settings: dict[str, object],
    difference_channel_count: int = 1,
    *,
    has_unrelated_frame: bool = False,
) -> MaskResults:
    """Write the requested outputs of each frame, and the figure of the one with the most flagged pixels.

    Args:
        context: The job.
        grid_image: The image whose grid and frame count the outputs take.
        detections: For each frame, its result and the compared images, if any. Consumed one frame at a
            time, after the outputs have been checked.
        settings: The pixel size and the limits of the gate.
        reported_settings: The settings to report.
        difference_channel_count: The channel count of AFTER.
        has_unrelated_frame: See `MapWriter`.
    """
    context.check_output(Output.MAIN, "mask", grid_image)
    context.check_output(Output.LABELS, "labels", grid_image)
    context.check_output(Output.MAP, "map", grid_image)
    _check_regions_output(context, grid_image)
    calibration = resolve_calibration(context, grid_image, settings)
    figure_file = context.get_figure_file()
    frames: list[FrameMeasurement] = []
    total: Measurement | None = None
    max_flagged_count = -1
    with ExitStack() as open_files:
        difference_writer = DifferenceWriter(context, grid_image, difference_channel_count, open_files)
        for frame_index, (detection, pair) in enumerate(detections):
            if frame_index == 0:
                writer = _DetectionWriter(context, grid_image, detection, open_files, has_unrelated_frame)
            writer.write_frame(detection, calibration, frame_index)
            difference_writer.write_frame(detection.map, frame_index)
            if figure_file and detection.regions.flagged_pixels > max_flagged_count:
                max_flagged_count, figure_frame = detection.regions.flagged_pixels, (detection, pair)
            measurement = measure_detection(
                detection, settings.threshold, settings.levels, calibration, frame_index, pair
            )
            warnings = detection.warnings + (
                pair.list_warnings(measurement.compared_fraction) if pair else ()
            )
            context.add_warnings(warnings, frame_index if len(grid_image.frames) > 1 else None)
            total = add_measurements(total, measurement) if total else measurement
            frames.append(to_frame_measurement(measurement))
    assert total is not None  # an image has at least one frame
    if figure_file:
        from brightcli.reports.figures import draw_detection

        detection, pair = figure_frame
        if pair:
            detection = replace(detection, map=detection.map.materialize())
        draw_detection(
            figure_file, detection, (pair.before, pair.after) if pair else None, calibration, settings.levels
        )
    return MaskResults(
        settings=reported_settings,
        gate=evaluate_gate(frames, settings, context.gate_obstacles),
        total=total,
        crs=grid_image.georeference.crs if grid_image.georeference else None,
        frames=frames,
    )


def _check_regions_output(context: JobContext, grid_image: Image) -> None:
    """Raise if the format of `--regions` cannot store the regions, and warn if its suffix is misleading."""
    path, georeference = context.item.outputs.get(Output.REGIONS), grid_image.georeference
    if _is_geojson_requested(context):
        require(
            grid_image.spatial_shape[0] == 1, f"{path}: GeoJSON cannot store a volume; use .csv or --labels"
        )
        if georeference and not georeference.pixel_to_lonlat:
            context.add_warnings([f"{path}: {grid_image.name} has no longitudes, so polygons are in pixels"])
    elif path and path.suffix.lower() not in _CSV_SUFFIXES:
        context.add_warnings([f"{path}: written as CSV despite its suffix; --regions takes .csv or .geojson"])


def _is_geojson_requested(context: JobContext) -> bool:
    path = context.item.outputs.get(Output.REGIONS)
    return path is not None and path.suffix.lower() == ".geojson"


class _DetectionWriter:
    """Those of the mask, the label image, the map and the region table that were requested."""

    def __init__(
        self,
        context: JobContext,
        grid_image: Image,
        first_detection: DetectionResult,
        open_files: ExitStack,
        has_unrelated_frame: bool,
    ) -> None:
        enter, paths = open_files.enter_context, context.temporary_paths
        self._mask: ImageWriter | None = None
        self._labels: ImageWriter | None = None
        self._map: MapWriter | None = None
        self._write_regions: Callable[[Regions, PixelCalibration, int], None] | None = None
        if Output.MAIN in paths:
            self._mask = enter(context.create_output(Output.MAIN, "mask", grid_image))
        if Output.LABELS in paths:
            # A series takes the default type, since a later frame may have more regions than the first.
            dtype = first_detection.regions.labels.dtype if len(grid_image.frames) == 1 else None
            self._labels = enter(context.create_output(Output.LABELS, "labels", grid_image, dtype=dtype))
        if Output.MAP in paths:
            self._map = MapWriter(
                context,
                Output.MAP,
                grid_image,
                first_detection.map,
                open_files,
                has_unrelated_frame=has_unrelated_frame,
            )
        if Output.REGIONS in paths:
            file = enter(paths[Output.REGIONS].open("w", encoding="utf-8", newline=""))
            self._write_regions = partial(write_regions, file)
            if _is_geojson_requested(context):
                from brightcli.reports.geojson import GeoJsonWriter

                writer = GeoJsonWriter(file)
                open_files.callback(writer.close_collection)
                self._write_regions = writer.write_regions

    def write_frame(
        self, detection: DetectionResult, calibration: PixelCalibration, frame_index: int
    ) -> None:
        regions = detection.regions
        if self._mask:
            scan_blocks(regions.mask, self._mask.get_frame_consumer(frame_index), label="writing the mask")
        if self._labels:
            scan_blocks(
                regions.labels, self._labels.get_frame_consumer(frame_index), label="writing the labels"
            )
        if self._map:
            self._map.write_frame(detection.map, frame_index)
        if self._write_regions:
            self._write_regions(regions, calibration, frame_index)
