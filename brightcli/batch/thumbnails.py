"""Renders the thumbnails of one item for the batch page, from its input and output files."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from brightcli.blocks import Array, Box, Source, crop_source
from brightcli.commands.context import Item
from brightcli.commands.input_names import parse_input_name
from brightcli.commands.roles import Input, InputKey, NumberedInput, Output
from brightcli.formats import open_image
from brightcli.reports.figures import render_thumbnail
from brightcli.reports.formatters import create_formatter
from brightcli.reports.report import Report
from brightcli.spatial.resampling import resample_source

THUMBNAIL_SIZE = 256


class _ThumbnailSpec(NamedTuple):
    """One thumbnail. If `is_outlined`, the regions of the main output are drawn on it."""

    key: InputKey | Output
    caption: str
    is_map: bool = False
    is_outlined: bool = False


_SPECS_BY_COMMAND = {
    "normalize": [
        _ThumbnailSpec(Input.REFERENCE, "reference"),
        _ThumbnailSpec(Input.IMAGE, "image"),
        _ThumbnailSpec(Output.MAIN, "result"),
    ],
    "subtract": [
        _ThumbnailSpec(Input.BEFORE, "before"),
        _ThumbnailSpec(Input.AFTER, "after"),
        _ThumbnailSpec(Output.MAIN, "map", is_map=True),
    ],
    "fuse": [
        _ThumbnailSpec(NumberedInput(Input.MAP, 1), "first map", is_map=True),
        _ThumbnailSpec(Output.MAIN, "fused", is_map=True),
    ],
    "threshold": [_ThumbnailSpec(Input.MAP, "map, regions outlined", is_map=True, is_outlined=True)],
    "detect": [
        _ThumbnailSpec(Input.BEFORE, "before"),
        _ThumbnailSpec(Input.AFTER, "after, regions outlined", is_outlined=True),
    ],
}


def render_thumbnails(item: Item, report: Report[Any]) -> list[tuple[str, bytes]]:
    """Return the caption and PNG data of each thumbnail of the command whose file `item` has."""
    frame_index = create_formatter(report).select_thumbnail_frame()
    return [
        (spec.caption, _render_file(item, spec, frame_index, _get_matrix(report, spec, frame_index)))
        for spec in _SPECS_BY_COMMAND[report.command]
        if spec.key in (item.outputs if isinstance(spec.key, Output) else item.inputs)
    ]


def _get_matrix(report: Report[Any], spec: _ThumbnailSpec, frame_index: int) -> Array | None:
    """Return the matrix by which the file of `spec` was resampled onto the main output's grid, if it was."""
    transform = report.results.frames[frame_index].transform if spec.key is Input.AFTER else None
    return np.array(transform.matrix) if transform else None


def _render_file(item: Item, spec: _ThumbnailSpec, frame_index: int, matrix: Array | None) -> bytes:
    if isinstance(spec.key, Output):
        path, nodata, axes = item.outputs[spec.key], None, None
    else:
        path = parse_input_name(item.inputs[spec.key]).image_name
        nodata, axes = item.file_settings.nodata, item.file_settings.axes
    with ExitStack() as open_files:
        image = open_files.enter_context(open_image(path, nodata=nodata, axes=axes, as_map=spec.is_map))
        mask: Source | None = None
        if spec.is_outlined and Output.MAIN in item.outputs:
            mask = open_files.enter_context(open_image(item.outputs[Output.MAIN])).frames[frame_index]
        frame: Source = image.frames[frame_index if len(image.frames) > 1 else 0]
        if mask and matrix is not None:
            frame = resample_source(frame, mask.spatial_shape, matrix)
        if mask and mask.spatial_shape != frame.spatial_shape:  # BEFORE is a larger page
            mask = crop_source(mask, Box((0, 0, 0), frame.spatial_shape))
        return render_thumbnail(frame, mask, is_map=spec.is_map, size=THUMBNAIL_SIZE)
