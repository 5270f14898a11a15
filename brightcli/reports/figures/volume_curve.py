"""The plot of flagged and excess volume against the significance level."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from brightcli.engine.change.levels import count_levels
from brightcli.reports.figures import canvas
from brightcli.reports.regions import measure_region_volumes
from brightcli.spatial.calibration import PixelCalibration

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from brightcli.engine.change.threshold import DetectionResult

DEFAULT_LEVEL_RANGE = 1e-6, 0.1
CURVE_POINT_COUNT = 60


def plot_volume_curve(
    axes: Axes, result: DetectionResult, calibration: PixelCalibration, table_levels: Sequence[float]
) -> None:
    """Plot the `volumes` table as curves, with a marker at the mask's level and each of `table_levels`."""
    marked_levels = {level for level in (result.level, *table_levels) if 0 < level < 1}
    bounds = [*DEFAULT_LEVEL_RANGE, *marked_levels]
    levels = sorted({*np.geomspace(min(bounds), max(bounds), CURVE_POINT_COUNT).tolist(), *marked_levels})
    counts = count_levels(result.map.source, levels)
    pixel_volume = measure_region_volumes(result.regions, calibration).pixel_volume
    exponents = [math.log10(level) for level in levels]
    flagged = [count.flagged_pixels * pixel_volume for count in counts]
    excess = [count.excess_pixels * pixel_volume for count in counts]
    expected = [count.expected_false_pixels * pixel_volume for count in counts]
    marked_indices = [index for index, level in enumerate(levels) if level in marked_levels]
    for volumes, color, label in ((flagged, canvas.BLUE, "p ≤ level"), (excess, canvas.RED, "excess")):
        axes.plot(exponents, volumes, "o-", color=color, markevery=marked_indices, label=label)
    axes.plot(exponents, expected, "--", color=canvas.GRAY, linewidth=1, label="expected false positives")
    # The false positives at high levels would flatten the other curves, so they do not set the range.
    visible_volumes = [10 * pixel_volume, *excess, *(flagged[index] for index in marked_indices)]
    if result.changed_pixels_interval:
        low, high = (bound * pixel_volume for bound in result.changed_pixels_interval)
        axes.axhspan(low, high, color=canvas.GRAY, alpha=0.2, linewidth=0, label="estimated change, 95%")
        visible_volumes.append(high)
    if result.level in marked_levels:
        label = f"level of the mask, {result.level:.3g}"
        axes.axvline(math.log10(result.level), color="black", linestyle=":", linewidth=1, label=label)
    decade_step = math.ceil(-exponents[0] / 10)
    ticks = range(-1, math.ceil(exponents[0] - 0.01) - 1, -decade_step)
    axes.set_xticks(ticks, [canvas.format_power_of_ten(tick) for tick in ticks])
    axes.set(
        title="volume against level",
        xlabel="significance level",
        ylabel=f"volume ({calibration.volume_unit})",
        ylim=(0, 1.25 * max(visible_volumes)),
    )
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
