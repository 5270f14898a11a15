"""The figure of `normalize --apply`, which has no reference image."""

from brightcli.blocks import Source
from brightcli.reports.figure_file import FigureFile
from brightcli.reports.figures import canvas
from brightcli.reports.figures.view import SliceView


def draw_applied_fit(file: FigureFile, image: Source, result: Source) -> None:
    """Write a figure of the central slices of `image` and its normalized `result`, with one display range."""
    view = SliceView.from_slice(image.spatial_shape, image.spatial_shape[0] // 2)
    title = f"{canvas.format_file_name(image)} normalized with stored coefficients"
    with canvas.create_figure(file, title, 2, [canvas.compute_row_height(image)]) as rows:
        image_axes, result_axes = canvas.create_panels(rows[0], 2)
        stretch = canvas.show_image(result_axes, view, result, "result")
        canvas.show_image(image_axes, view, image, "image, in the result's display range", stretch)
