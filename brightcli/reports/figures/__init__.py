"""Figures of each command's result, drawn from downsampled views and pixel samples in bounded memory.

Matplotlib is imported only by the `draw_` functions, when they are called.
"""

from brightcli.reports.figures.detection import draw_detection
from brightcli.reports.figures.normalization import draw_normalization
from brightcli.reports.figures.p_value_map import draw_map
from brightcli.reports.figures.thumbnail import render_thumbnail

__all__ = ["draw_detection", "draw_map", "draw_normalization", "render_thumbnail"]
