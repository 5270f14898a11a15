"""The `volumes` table of `threshold` and `detect`: one row for each significance level."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from brightcli.engine.change.levels import LevelCount, count_levels
from brightcli.engine.change.threshold import DetectionResult
from brightcli.settings import ThresholdSettings


@dataclass(frozen=True, kw_only=True)
class VolumeRow:
    """The pixels with p <= `level`, before any region is removed. See `LevelCount` for the formulas."""

    level: float
    flagged_pixels: int
    flagged_volume: float
    expected_false_pixels: float
    excess_pixels: float
    excess_volume: float


def measure_volumes(
    detection: DetectionResult,
    settings: ThresholdSettings,
    levels: Sequence[float],
    pixel_volume: float,
) -> list[VolumeRow]:
    """Return a row for each of `levels`, or for the level of `detection` if `levels` is empty."""
    if len(levels) > 1 or settings.min_size > 1 or settings.min_width > 0 or not detection.is_level_set:
        counts = count_levels(detection.map.source, levels or [detection.level])
    else:  # the mask is exactly p <= level, so no scan is needed
        counts = [LevelCount(detection.level, detection.regions.flagged_pixels, detection.valid_pixels)]
    return [
        VolumeRow(
            level=count.level,
            flagged_pixels=count.flagged_pixels,
            flagged_volume=count.flagged_pixels * pixel_volume,
            expected_false_pixels=count.expected_false_pixels,
            excess_pixels=count.excess_pixels,
            excess_volume=count.excess_pixels * pixel_volume,
        )
        for count in counts
    ]


def add_volume_rows(first: VolumeRow, second: VolumeRow) -> VolumeRow:
    """Return the total of two frames. Its level is the higher one, if each frame selected its own."""
    sums = {name: value + getattr(second, name) for name, value in vars(first).items()}
    return replace(VolumeRow(**sums), level=max(first.level, second.level))
