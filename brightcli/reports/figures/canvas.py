"""The layout and style that all figures share, and the panels that display images."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from brightcli.blocks import Array, Source
from brightcli.reports.figure_file import FigureFile
from brightcli.reports.figures.colors import (
    COLORMAP_DECADE_COUNT,
    MAX_DISPLAY_CHANNEL_COUNT,
    ContrastStretch,
    apply_p_value_colormap,
)
from brightcli.reports.figures.view import SliceView
from brightcli.reports.text import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import SubFigure

PANEL_WIDTH_INCHES = 4.2
TITLE_HEIGHT_INCHES = 0.45
PLOT_HEIGHT_INCHES = 3.3
# About one cell per output pixel, so that resampling cannot remove a single significant cell.
P_VALUE_PANEL_SIZE = 512
# A more elongated image is stretched to fill its panel; otherwise it would be displayed as a line.
MAX_ASPECT_RATIO = 12
MAX_FILE_NAME_LENGTH = 36
BLUE, RED, GRAY = "#2166ac", "#d6204b", "#777777"
_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10.5,
    "figure.titlesize": 13,
    "font.size": 9.5,
    "legend.framealpha": 0.85,
    "legend.edgecolor": "none",
    "pdf.fonttype": 42,  # TrueType: journals reject the default Type 3 fonts
    "svg.hashsalt": "brightcli",  # element IDs are otherwise random
    "text.parse_math": False,
}
# Without dates and library versions, equal results give identical files. In a vector format, `dpi` applies to
# the embedded images.
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"dpi": 120, "metadata": {"Software": None}, "pil_kwargs": {"compress_level": 3}},
    "svg": {"dpi": 200, "metadata": {"Creator": None, "Date": None}},
    "pdf": {"dpi": 200, "metadata": {"Creator": None, "Producer": None, "CreationDate": None}},
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@contextmanager
def create_figure(
    file: FigureFile, title: str, column_count: int, row_heights: list[float]
) -> Iterator[list[SubFigure]]:
    """Yield one subfigure for each of `row_heights` (in inches), and on success write `file`."""
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # Characters of a file name that the font lacks are drawn as boxes; the user cannot act on a warning.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        size = column_count * PANEL_WIDTH_INCHES + 0.8, sum(row_heights) + TITLE_HEIGHT_INCHES
        figure = Figure(size, layout="constrained")
        figure.suptitle(title)
        yield list(figure.subfigures(len(row_heights), squeeze=False, height_ratios=row_heights).flat)
        figure.savefig(file.path, format=file.format, **_SAVE_OPTIONS[file.format])


def create_panels(row: SubFigure, count: int) -> list[Axes]:
    """Divide `row` into `count` axes, from left to right."""
    return list(row.subplots(1, count, squeeze=False).flat)


def compute_row_height(source: Source) -> float:
    """Return the height, in inches, of a row of titled panels that display `source`."""
    _, row_count, column_count = source.spatial_shape
    return PANEL_WIDTH_INCHES * min(max(row_count / column_count, 0.4), 1.25) + TITLE_HEIGHT_INCHES


def format_file_name(source: Source) -> str:
    """Return the printable base name of `source`, truncated at the start to `MAX_FILE_NAME_LENGTH`."""
    name = escape_control_characters(Path(source.name).name)
    return name if len(name) <= MAX_FILE_NAME_LENGTH else "…" + name[1 - MAX_FILE_NAME_LENGTH :]


def format_slice_suffix(source: Source, view: SliceView) -> str:
    """Return a title suffix such as ", z = 4" for a volume, and "" for a 2-D image."""
    return f", z = {view.box.start[0]}" if source.spatial_shape[0] > 1 else ""


def format_power_of_ten(exponent: float) -> str:
    """Return a tick label such as "10⁻³", or "1" for the exponent 0."""
    return "10" + str(round(exponent)).translate(_SUPERSCRIPTS) if round(exponent) else "1"


def show_rgb(axes: Axes, view: SliceView, rgb: Array, title: str) -> None:
    """Display the cells `rgb[Y, X, 3]` of `view`, in data coordinates that are pixels of the full image."""
    (_, top, left), (_, bottom, right) = view.box
    height, width = np.multiply(rgb.shape[:2], view.factor)
    is_elongated = max(height, width) > MAX_ASPECT_RATIO * min(height, width)
    extent = left, left + width, top + height, top
    axes.imshow(rgb, extent=extent, aspect="auto" if is_elongated else "equal")
    axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[], title=title)
    axes.spines[:].set(visible=True, color="#bbbbbb")


def show_image(
    axes: Axes, view: SliceView, source: Source, title: str, stretch: ContrastStretch | None = None
) -> ContrastStretch:
    """Display `source` with `stretch`, or with one fitted to it, and return the stretch for reuse."""
    stretch = stretch or ContrastStretch.fit(source)
    if source.channel_count > MAX_DISPLAY_CHANNEL_COUNT:
        title += f" ({MAX_DISPLAY_CHANNEL_COUNT} of {source.channel_count} channels)"
    show_rgb(axes, view, view.render_image(source, stretch), title + format_slice_suffix(source, view))
    return stretch


def show_p_values(axes: Axes, view: SliceView, p_values: Source) -> None:
    """Display a p-value map with a logarithmic color bar."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize

    view = SliceView.from_box(view.box, P_VALUE_PANEL_SIZE)
    show_rgb(axes, view, view.render_p_values(p_values), "p-value" + format_slice_suffix(p_values, view))
    max_exponent = np.log10(view.expected_min_p)
    min_exponent = max_exponent - COLORMAP_DECADE_COUNT
    colors = apply_p_value_colormap(np.linspace(COLORMAP_DECADE_COUNT, 0, 256))
    mappable = ScalarMappable(Normalize(min_exponent, max_exponent), ListedColormap(colors / 255))
    colorbar = axes.figure.colorbar(mappable, axes.inset_axes((1.03, 0, 0.04, 1)), extend="min")
    exponents = np.arange(np.ceil(min_exponent), np.floor(max_exponent) + 1).tolist()
    colorbar.set_ticks(exponents, labels=[format_power_of_ten(exponent) for exponent in exponents])
    colorbar.outline.set_linewidth(0.4)
    if view.factor > 1:
        colorbar.set_label(f"minimum p in {view.factor} × {view.factor} pixels")  # noqa: RUF001
