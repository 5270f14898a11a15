"""The figure of `normalize`: the images, and each channel's scattergram before and after the fit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from brightcli.blocks import Array, Block, Box, Source, map_blocks, select_channel
from brightcli.engine.normalization.mosaic import COLOR_NAMES, split_colors
from brightcli.engine.normalization.selection import intersect_masks
from brightcli.reports.figure_file import FigureFile
from brightcli.reports.figures import canvas
from brightcli.reports.figures.colors import NODATA_COLOR
from brightcli.reports.figures.scatter import compute_bin_edges, plot_scattergram, sample_values
from brightcli.reports.figures.view import SliceView
from brightcli.reports.text import format_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_CHANNEL_COUNT = 4
# Beyond this gain or its inverse, the images have different units and cannot share a display range.
MAX_COMPARABLE_GAIN = 5
# The residual's color range covers this quantile of its magnitude, and at least this multiple of the median,
# so that noise stays pale.
RESIDUAL_QUANTILE = 0.999
MIN_RESIDUAL_RANGE = 8


def draw_normalization(
    file: FigureFile,
    reference: Source,
    image: Source,
    result: Source,
    gains: Sequence[float],
    offsets: Sequence[float],
    bayer_pattern: str | None = None,
) -> None:
    """Write a figure of the central slices of the images and the residual, and plots of each channel.

    `result` is `gains[c] * image + offsets[c]` in channel c. The images must have the same shape.
    Only the first `MAX_PLOTTED_CHANNEL_COUNT` channels are plotted. With `bayer_pattern`, the channels
    are the colors of the mosaic.
    """
    view = SliceView.from_slice(image.spatial_shape, image.spatial_shape[0] // 2)
    plotted_channel_count = min(len(gains), MAX_PLOTTED_CHANNEL_COUNT)
    title = f"{canvas.format_file_name(image)} normalized to {canvas.format_file_name(reference)}"
    if plotted_channel_count < image.channel_count:
        title += f" (the first {plotted_channel_count} of {image.channel_count} channels)"
    plot_height = canvas.PLOT_HEIGHT_INCHES * (1 if plotted_channel_count == 1 else 0.8)
    row_heights = [canvas.compute_row_height(image), *[plot_height] * plotted_channel_count]
    is_comparable = all(1 / MAX_COMPARABLE_GAIN < gain < MAX_COMPARABLE_GAIN for gain in gains)
    with canvas.create_figure(file, title, 4, row_heights) as (image_row, *plot_rows):
        image_axes, result_axes, reference_axes, residual_axes = canvas.create_panels(image_row, 4)
        stretch = canvas.show_image(reference_axes, view, reference, "reference")
        canvas.show_image(result_axes, view, result, "result", stretch)
        if is_comparable:
            canvas.show_image(image_axes, view, image, "image", stretch)
        else:
            canvas.show_image(image_axes, view, image, "image, separate display range")
        _show_residual(residual_axes, view, reference, result)
        for channel, row in enumerate(plot_rows):
            sources = (
                select_channel(split_colors(source, bayer_pattern), channel)
                for source in (reference, image, result)
            )
            (reference_values,), (image_values,), (result_values,) = sample_values(*sources)
            gain, offset = gains[channel], offsets[channel]
            prefix = f"channel {channel} " if image.channel_count > 1 else ""
            if bayer_pattern:
                prefix = f"{COLOR_NAMES[channel]} "
            before_axes, after_axes, histogram_axes = canvas.create_panels(row, 3)
            _plot_fit(before_axes, image_values, reference_values, gain, offset, _format_fit(gain, offset))
            before_axes.set(title=prefix + "before", xlabel="image")
            _plot_fit(after_axes, result_values, reference_values, 1, 0, "identity")
            after_axes.set(title=prefix + "after", xlabel="result")
            _plot_histograms(
                histogram_axes, reference_values, image_values if is_comparable else None, result_values
            )
            histogram_axes.set(title=prefix + "histograms")


def _show_residual(axes: Axes, view: SliceView, reference: Source, result: Source) -> None:
    """Display `result - reference` with a diverging color map; in each cell, the largest channel."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    def subtract_blocks(_: Box, first: Block, second: Block) -> Block:
        difference = np.subtract(first.fill_invalid(0), second.fill_invalid(0), dtype=np.float64)
        return Block(difference, intersect_masks(first.valid, second.valid))

    difference = map_blocks(
        subtract_blocks, result, reference, channel_count=result.channel_count, dtype=np.float64
    )
    channels = view.downsample(difference, "mean")
    largest_indices = np.nan_to_num(np.abs(channels), nan=-1).argmax(axis=0, keepdims=True)
    residual = np.take_along_axis(channels, largest_indices, axis=0)[0]
    is_valid = np.isfinite(residual)
    magnitudes = np.abs(residual[is_valid]) if is_valid.any() else np.zeros(1)
    median, high = np.quantile(magnitudes, (0.5, RESIDUAL_QUANTILE)).tolist()
    limit = max(high, MIN_RESIDUAL_RANGE * median) or float(magnitudes.max()) or 1
    mappable = ScalarMappable(Normalize(-limit, limit), "RdBu_r")
    rgb = mappable.to_rgba(np.nan_to_num(residual), bytes=True)[..., :3]
    rgb[~is_valid] = NODATA_COLOR
    canvas.show_rgb(axes, view, rgb, "result - reference" + canvas.format_slice_suffix(result, view))
    colorbar = axes.figure.colorbar(mappable, axes.inset_axes((1.03, 0, 0.04, 1)), extend="both")
    colorbar.outline.set_linewidth(0.4)
    if len(channels) > 1:
        colorbar.set_label("channel with the largest difference")


def _format_fit(gain: float, offset: float) -> str:
    return f"{format_number(gain)} · image {'-' if offset < 0 else '+'} {format_number(abs(offset))}"


def _plot_fit(axes: Axes, values: Array, reference: Array, gain: float, offset: float, label: str) -> None:
    plot_scattergram(axes, values, reference)
    x_limits = np.array(axes.get_xlim())
    axes.plot(x_limits, gain * x_limits + offset, color=canvas.RED, linewidth=1.2, label=label)
    axes.set(ylabel="reference")
    axes.legend(loc="upper left")


def _plot_histograms(axes: Axes, reference: Array, image: Array | None, result: Array) -> None:
    series = [
        ("reference", reference, "#c4d8ec"),
        ("image", image, canvas.GRAY),
        ("result", result, canvas.RED),
    ]
    for label, values, color in series:
        if values is not None and len(values):
            edges = compute_bin_edges(values)[::2]
            counts, _ = np.histogram(values, edges)
            densities = counts / (len(values) * np.diff(edges))
            axes.stairs(densities, edges, fill=label == "reference", color=color, label=label)
    axes.set(xlabel="intensity", ylabel="density, log scale", yscale="log", yticks=[])
    axes.minorticks_off()
    axes.locator_params("x", nbins=6)
    if len(reference):
        axes.legend(loc="best")
