"""The figure of `threshold` and `detect`: outlined, labeled regions, and zoomed views of the largest."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from brightcli.blocks import Array, Box, Source
from brightcli.engine.labeling import Regions
from brightcli.reports.figure_file import FigureFile
from brightcli.reports.figures import canvas
from brightcli.reports.figures.colors import ContrastStretch
from brightcli.reports.figures.outlines import MAX_OUTLINED_REGION_COUNT, RegionOutlines
from brightcli.reports.figures.view import SliceView, find_peak_slices
from brightcli.reports.figures.volume_curve import plot_volume_curve
from brightcli.reports.text import format_count, format_percent
from brightcli.spatial.calibration import PixelCalibration

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

    from brightcli.engine.change.threshold import DetectionResult

MAX_SLICE_COUNT = 3
MAX_ZOOMED_REGION_COUNT = 4
ZOOM_ROW_HEIGHT_INCHES = 1.95
VOLUME_ROW_HEIGHT_INCHES = 2.6
# The maximum side of a zoomed view in cells, and its minimum side in image pixels.
ZOOM_PANEL_SIZE = 256
MIN_ZOOM_BOX_SIZE = 32
_IMAGE_ROLES = ("before", "after")


def draw_detection(
    file: FigureFile,
    result: DetectionResult,
    pair: tuple[Source, Source] | None,
    calibration: PixelCalibration | None = None,
    levels: Sequence[float] = (),
) -> None:
    """Write a figure of the regions of `result` beside its p-value map, and of volume against level.

    A volume has one row for each of up to `MAX_SLICE_COUNT` slices in which the flagged area peaks.

    Args:
        file: The output file.
        result: The detection to display.
        pair: The (before, after) images as they were compared. If None, the regions are outlined
            on the mask.
        calibration: The unit of the volumes; by default pixels.
        levels: The levels of the `volumes` table, which are marked.
    """
    regions, p_values = result.regions, result.map.source
    spatial_shape = p_values.spatial_shape
    images = list(pair or ())
    views = [SliceView.from_slice(spatial_shape, z) for z in find_peak_slices(regions.mask, MAX_SLICE_COUNT)]
    row_heights = [canvas.compute_row_height(p_values) * (1 if len(views) == 1 else 0.8)] * len(views)
    has_zoom_row = bool(pair and regions.count and spatial_shape[0] == 1)
    if has_zoom_row:
        row_heights.append(ZOOM_ROW_HEIGHT_INCHES)
    row_heights.append(VOLUME_ROW_HEIGHT_INCHES)
    column_count = 3 if pair else 2
    with canvas.create_figure(file, _format_title(result), column_count, row_heights) as rows:
        for row, view in zip(rows, views, strict=False):
            *image_panels, p_value_panel = canvas.create_panels(row, column_count)
            canvas.show_p_values(p_value_panel, view, p_values)
            stretches = [
                canvas.show_image(axes, view, image, f"{role}: {canvas.format_file_name(image)}")
                for axes, image, role in zip(image_panels, images, _IMAGE_ROLES, strict=False)
            ]
            if not pair:
                _show_mask(image_panels[0], view, regions.mask, result.level)
            outlines = RegionOutlines(view, regions)
            for axes in image_panels:
                outlines.draw_boundaries(axes)
                outlines.draw_labels(axes)
        if has_zoom_row:
            _draw_zoomed_regions(rows[-2], regions, images, stretches)
        (volume_axes,) = canvas.create_panels(rows[-1], 1)
        plot_volume_curve(volume_axes, result, calibration or PixelCalibration(), levels)


def _format_title(result: DetectionResult) -> str:
    regions = result.regions
    if not regions.count:
        return "No pixel is flagged"
    size = format_count(regions.flagged_pixels, "voxel" if regions.mask.spatial_shape[0] > 1 else "pixel")
    percentage = format_percent(regions.flagged_pixels / result.valid_pixels)
    title = f"{format_count(regions.count, 'region')}: {size}, {percentage} of those compared"
    if regions.count > MAX_OUTLINED_REGION_COUNT:
        title += f"; the largest {MAX_OUTLINED_REGION_COUNT:,} are outlined"
    return title


def _show_mask(axes: Axes, view: SliceView, mask: Source, level: float) -> None:
    flagged = view.downsample(mask, "max")[0] > 0
    rgb = np.where(flagged[..., None], 255, (30, 30, 30))
    title = f"mask: p ≤ {level:.3g}" if level else "mask"
    canvas.show_rgb(axes, view, rgb, title + canvas.format_slice_suffix(mask, view))


def _draw_zoomed_regions(
    row: SubFigure, regions: Regions, images: list[Source], stretches: list[ContrastStretch]
) -> None:
    properties = regions.measure(slice(MAX_ZOOMED_REGION_COUNT))
    subfigures = row.subfigures(1, MAX_ZOOMED_REGION_COUNT, squeeze=False, wspace=0.04)[0]
    image_shape = images[0].spatial_shape[1:]
    for index, pixel_count in enumerate(properties.pixel_count.tolist()):
        box = _compute_zoom_box(properties.start[index, 1:], properties.stop[index, 1:], image_shape)
        view = SliceView.from_box(box, ZOOM_PANEL_SIZE)
        outlines = RegionOutlines(view, regions)
        subfigures[index].suptitle(f"region {index + 1}: {format_count(pixel_count, 'pixel')}", fontsize=10.5)
        panels = canvas.create_panels(subfigures[index], 2)
        for axes, image, stretch, role in zip(panels, images, stretches, _IMAGE_ROLES, strict=True):
            canvas.show_rgb(axes, view, view.render_image(image, stretch), "")
            axes.set_xlabel(role, color=canvas.GRAY, labelpad=2)
            outlines.draw_boundaries(axes)


def _compute_zoom_box(start: Array, stop: Array, image_shape: tuple[int, int]) -> Box:
    """Return a square with a margin around the (y, x) bounding box, moved and cropped to fit the image."""
    region_size = (stop - start).max()
    shape = np.minimum(max(int(1.5 * region_size), MIN_ZOOM_BOX_SIZE), image_shape)
    centered_start = (start + stop - shape) // 2
    top, left = np.clip(centered_start, 0, image_shape - shape).tolist()
    height, width = shape.tolist()
    return Box((0, top, left), (1, top + height, left + width))
