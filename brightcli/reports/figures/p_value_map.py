"""The figure of `subtract` and `fuse`: the p-value map, its inputs, and its deviation from uniformity."""

from typing import TYPE_CHECKING

import numpy as np

from brightcli.blocks import Source, select_channel
from brightcli.engine.change.histogram import PValueHistogram
from brightcli.reports.figure_file import FigureFile
from brightcli.reports.figures import canvas
from brightcli.reports.figures.scatter import compute_full_scattergram, show_counts
from brightcli.reports.figures.view import DISPLAY_SIGNIFICANCE_LEVEL, SliceView, find_most_significant_slice
from brightcli.reports.text import format_percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HISTOGRAM_BIN_COUNT = 20
_SIGNIFICANCE_LABEL = f"p ≤ {DISPLAY_SIGNIFICANCE_LEVEL:g}"
_UNIFORM_LABEL = "uniform (no change)"


def draw_map(
    file: FigureFile,
    p_values: Source,
    histogram: PValueHistogram,
    pair: tuple[Source, Source] | None,
) -> None:
    """Write a figure of a p-value map, its histogram and its empirical CDF.

    Args:
        file: The output file.
        p_values: The map. Of a volume, the slice with the most significant pixels is displayed.
        histogram: The histogram of all of `p_values`.
        pair: The (before, after) images as they were compared, to display with their scattergram; or None.
    """
    view = SliceView.from_slice(p_values.spatial_shape, find_most_significant_slice(p_values))
    significant_fraction = float(histogram.compute_cdf(np.array(DISPLAY_SIGNIFICANCE_LEVEL)))
    title = (
        f"{format_percent(significant_fraction)} of pixels have {_SIGNIFICANCE_LABEL}; "
        f"{format_percent(DISPLAY_SIGNIFICANCE_LEVEL)} are expected without change"
    )
    image_height, plot_height = canvas.compute_row_height(p_values), canvas.PLOT_HEIGHT_INCHES
    row_heights = [image_height, plot_height] if pair else [max(image_height, plot_height)]
    with canvas.create_figure(file, title, 3, row_heights) as rows:
        if pair:
            before_axes, after_axes, map_axes = canvas.create_panels(rows[0], 3)
            scatter_axes, histogram_axes, cdf_axes = canvas.create_panels(rows[1], 3)
            before, after = pair
            canvas.show_image(before_axes, view, before, f"before: {canvas.format_file_name(before)}")
            canvas.show_image(after_axes, view, after, f"after: {canvas.format_file_name(after)}")
            _plot_pair_scattergram(scatter_axes, before, after, p_values)
        else:
            map_axes, histogram_axes, cdf_axes = canvas.create_panels(rows[0], 3)
        canvas.show_p_values(map_axes, view, p_values)
        _plot_histogram(histogram_axes, histogram)
        _plot_empirical_cdf(cdf_axes, histogram)


def _plot_pair_scattergram(axes: Axes, before: Source, after: Source, p_values: Source) -> None:
    x, y, p = (select_channel(source, 0) for source in (before, after, p_values))
    scattergram = compute_full_scattergram(x, y, p, DISPLAY_SIGNIFICANCE_LEVEL)
    x_edges, y_edges = scattergram.x_edges, scattergram.y_edges
    show_counts(axes, scattergram.counts, x_edges, y_edges)
    rows, columns = np.nonzero(scattergram.significant_counts)
    x_centers = (x_edges[columns] + x_edges[columns + 1]) / 2
    y_centers = (y_edges[rows] + y_edges[rows + 1]) / 2
    axes.plot(x_centers, y_centers, ".", color=canvas.RED, markersize=3, mew=0, label=_SIGNIFICANCE_LABEL)
    suffix = " of the first channel" if max(before.channel_count, after.channel_count) > 1 else ""
    axes.set(title="scattergram" + suffix, xlabel="before", ylabel="after")
    axes.legend(loc="best", markerscale=3, handletextpad=0)


def _plot_histogram(axes: Axes, histogram: PValueHistogram) -> None:
    edges = np.linspace(0, 1, HISTOGRAM_BIN_COUNT + 1)
    cdf = histogram.compute_cdf(edges[1:])
    densities = np.diff(cdf, prepend=0) * HISTOGRAM_BIN_COUNT
    axes.bar(edges[:-1], densities, 0.94 / HISTOGRAM_BIN_COUNT, align="edge", color=canvas.BLUE)
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label=_UNIFORM_LABEL)
    max_density = max(1.5, 1.1 * densities.max())
    axes.set(title="histogram", xlabel="p", ylabel="density", xlim=(0, 1), ylim=(0, max_density))
    axes.legend(loc="upper right")


def _plot_empirical_cdf(axes: Axes, histogram: PValueHistogram) -> None:
    """Plot log10 of the CDF against log10 p, down to the fraction that one pixel represents."""
    decade_count = np.ceil(np.log10(histogram.valid_pixels + 1))
    min_exponent = -max(int(decade_count), 2)
    limits = min_exponent, 0
    exponents = np.linspace(*limits, 200)
    cdf = np.maximum(histogram.compute_cdf(10**exponents), 10.0 ** (min_exponent - 1))
    axes.plot(exponents, np.log10(cdf), color=canvas.BLUE, linewidth=2, label="observed")
    axes.plot(limits, limits, "k--", linewidth=1, label=_UNIFORM_LABEL)
    ticks = range(min_exponent, 1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [canvas.format_power_of_ten(tick) for tick in ticks])
    axes.set(title="empirical CDF", xlabel="p", ylabel="fraction of pixels ≤ p", xlim=limits, ylim=limits)
    axes.legend(loc="lower right")
