"""The results of `threshold` and `detect`: measurements of a change mask."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from brightcli.engine.change.threshold import DetectionResult
from brightcli.engine.registration.alignment import AlignedPair, AppliedTransform
from brightcli.reports.alignment import combine_alignments, describe_alignment
from brightcli.reports.maps import combine_detection_limits
from brightcli.reports.regions import Region, list_largest_regions, measure_region_volumes
from brightcli.reports.report import INLINE, GateResult, Results
from brightcli.reports.volumes import VolumeRow, add_volume_rows, measure_volumes
from brightcli.settings import ThresholdSettings
from brightcli.spatial.calibration import PixelCalibration

MAX_REPORTED_REGION_COUNT = 100
# The fields whose total over a series is the sum over its frames.
ADDITIVE_FIELDS = (
    "valid_pixels",
    "flagged_pixels",
    "flagged_volume",
    "expected_false_pixels",
    "region_count",
    "changed_pixels",
    "changed_volume",
    "brighter_volume",
    "darker_volume",
)


@dataclass(frozen=True, kw_only=True)
class FrameMeasurement:
    """The counts and volumes of a mask. docs/reports.md describes each field.

    `flagged_*` measure the mask. `changed_*` estimate all change, including what is too faint to flag.
    Fields that reports of release 0.1.0 lack have defaults.
    """

    level: float
    valid_pixels: int
    flagged_pixels: int
    flagged_volume: float
    expected_false_pixels: float
    region_count: int
    changed_pixels: float | None
    changed_volume: float | None
    brighter_volume: float | None
    darker_volume: float | None
    changed_pixels_interval: tuple[float, float] | None
    changed_volume_interval: tuple[float, float] | None = None
    volumes: list[VolumeRow] = field(default_factory=list)
    shift: dict[str, float] | None
    transform: AppliedTransform | None = None
    compared_fraction: float | None = None
    detection_limit: float | None = None

    @property
    def flagged_fraction(self) -> float:
        """The fraction of the valid pixels that is flagged; 0 if no pixel is valid."""
        return self.flagged_pixels / max(self.valid_pixels, 1)


@dataclass(frozen=True, kw_only=True)
class Measurement(FrameMeasurement):
    """The counts and volumes of a mask, with their units and its largest regions."""

    pixel_size: tuple[float, ...] | None
    unit: str
    volume_unit: str
    regions: list[Region] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class MaskResults(Results):
    """The measurements of all frames together, and of each. `crs` is that of the world coordinates."""

    settings: dict[str, object]
    gate: GateResult = field(metadata=INLINE)
    total: Measurement = field(metadata=INLINE)
    crs: str | None
    frames: list[FrameMeasurement]

    def get_gate(self) -> GateResult:
        """Return the result of `--fail-above` and `--fail-regions`."""
        return self.gate


def describe_threshold_settings(
    settings: ThresholdSettings, levels: Sequence[float], **default_rule: object
) -> dict[str, object]:
    """Return `settings` and `levels` for the report. `default_rule` applies if no rule is set."""
    return asdict(settings) | ({} if settings.rule_count else default_rule) | {"levels": levels}


def measure_detection(
    detection: DetectionResult,
    settings: ThresholdSettings,
    levels: Sequence[float],
    calibration: PixelCalibration,
    frame_index: int = 0,
    pair: AlignedPair | None = None,
) -> Measurement:
    """Return the measurements of one frame, with volumes in the units of `calibration`.

    `settings` made `detection`. `levels` are those of the `volumes` table, and start with `settings.level`.
    `pair` has the compared images, if there are any.
    """
    pixel_volume, brighter_volume, darker_volume = measure_region_volumes(detection.regions, calibration)

    def to_volume(pixel_count: float | None) -> float | None:
        return None if pixel_count is None else pixel_count * pixel_volume

    regions, volume_interval = detection.regions, None
    if detection.changed_pixels_interval:
        low, high = detection.changed_pixels_interval
        volume_interval = low * pixel_volume, high * pixel_volume
    return Measurement(
        level=detection.level,
        valid_pixels=detection.valid_pixels,
        flagged_pixels=regions.flagged_pixels,
        flagged_volume=regions.flagged_pixels * pixel_volume,
        expected_false_pixels=detection.expected_false_pixels,
        region_count=regions.count,
        changed_pixels=detection.changed_pixels,
        changed_volume=to_volume(detection.changed_pixels),
        brighter_volume=brighter_volume,
        darker_volume=darker_volume,
        changed_pixels_interval=detection.changed_pixels_interval,
        changed_volume_interval=volume_interval,
        volumes=measure_volumes(detection, settings, levels, pixel_volume),
        **describe_alignment(pair, detection.valid_pixels),
        detection_limit=detection.map.detection_limit,
        pixel_size=calibration.pixel_size,
        unit=calibration.unit,
        volume_unit=calibration.volume_unit,
        regions=list_largest_regions(regions, calibration, frame_index, MAX_REPORTED_REGION_COUNT),
    )


def add_measurements(first: Measurement, second: Measurement) -> Measurement:
    """Return the total of two frames. The bounds of intervals add, since errors may be correlated."""

    def add_field(name: str) -> Any:
        values = getattr(first, name), getattr(second, name)
        return None if None in values else sum(values)

    def add_interval(name: str) -> Any:
        intervals = getattr(first, name), getattr(second, name)
        return None if None in intervals else tuple(map(sum, zip(*intervals, strict=True)))

    regions = sorted(first.regions + second.regions, key=lambda region: -region.pixels)
    return replace(
        first,
        **{name: add_field(name) for name in ADDITIVE_FIELDS},
        level=max(first.level, second.level),
        changed_pixels_interval=add_interval("changed_pixels_interval"),
        changed_volume_interval=add_interval("changed_volume_interval"),
        volumes=list(map(add_volume_rows, first.volumes, second.volumes, strict=True)),
        **combine_alignments([first.compared_fraction, second.compared_fraction]),
        detection_limit=combine_detection_limits([first.detection_limit, second.detection_limit]),
        regions=regions[:MAX_REPORTED_REGION_COUNT],
    )


def to_frame_measurement(measurement: Measurement) -> FrameMeasurement:
    """Return `measurement` without its units and regions, which a report lists only once."""
    return FrameMeasurement(
        **{
            frame_field.name: getattr(measurement, frame_field.name)
            for frame_field in fields(FrameMeasurement)
        }
    )
