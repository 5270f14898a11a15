"""Traces the outline of a labeled region as polygons, with GDAL's polygonizer."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.errors import NotGeoreferencedWarning
from rasterio.features import shapes

from brightcli.blocks import Array, Box, Source, crop_source, get_runtime

# Closed rings [N, 2]: the exterior, then the holes.
type Polygon = list[Array]

MAX_IN_MEMORY_PIXEL_COUNT = 1 << 22
_GDAL_CACHE_BYTES = 16 << 20


def trace_polygons(
    labels: Source, label: int, box: Box, max_pixel_count: int = MAX_IN_MEMORY_PIXEL_COUNT
) -> list[Polygon]:
    """Return valid polygons that cover exactly the pixels of the 2-D `labels` that equal `label`.

    Vertices are (x, y), with (0, 0) at the outer corner of the first pixel. Parts that touch only at a
    corner are separate polygons. Memory grows with the length of the outline, not with its area.

    Args:
        labels: The label image.
        label: The value of the region.
        box: A bounding box of the region.
        max_pixel_count: A larger `box` is traced from a temporary file.
    """
    with _open_region(crop_source(labels, box), label, max_pixel_count) as region:
        geometries = [geometry for geometry, _ in shapes(region, mask=region, connectivity=4)]
    origin = box.start[:0:-1]
    return [[np.add(ring, origin) for ring in geometry["coordinates"]] for geometry in geometries]


def trace_box(box: Box) -> Polygon:
    """Return the polygon of a region that fills the 2-D `box`. Most regions of a noisy map are one pixel."""
    (_, top, left), (_, bottom, right) = box
    return [np.array([(left, top), (left, bottom), (right, bottom), (right, top), (left, top)], float)]


def subdivide_ring(ring: Array, max_length: float) -> Array:
    """Return `ring` with vertices inserted, so that no edge is longer than `max_length`."""
    lengths = np.linalg.norm(np.diff(ring, axis=0), axis=1)
    indices = np.concatenate([[0], np.ceil(lengths / max_length).cumsum()])
    positions = np.arange(indices[-1] + 1)
    return np.column_stack([np.interp(positions, indices, coordinates) for coordinates in ring.T])


def orient_polygon(polygon: Polygon) -> Polygon:
    """Return `polygon` with a counterclockwise exterior and clockwise holes, if the y axis points up."""
    oriented = []
    for index, ring in enumerate(polygon):
        x, y = (ring - ring[0]).T
        is_counterclockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]
        oriented.append(ring if is_counterclockwise == (index == 0) else ring[::-1])
    return oriented


@contextmanager
def _open_region(labels: Source, label: int, max_pixel_count: int) -> Iterator[Any]:
    """Yield a uint8 array or rasterio band that is 1 where `labels` equals `label`."""
    extent = Box.from_shape(labels.spatial_shape)

    def read_region(box: Box) -> Array:
        is_inside: Array = labels.read(box).data[0, 0] == label
        return is_inside.view(np.uint8)

    if extent.size <= max_pixel_count:
        yield read_region(extent)
        return
    _, height, width = extent.shape
    profile = {"width": width, "height": height, "count": 1, "dtype": "uint8", "compress": "packbits"}
    with (
        tempfile.TemporaryDirectory(dir=get_runtime().temporary_directory) as directory,
        rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES),
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
    ):
        path = Path(directory, "region.tif")
        with rasterio.open(path, "w", **profile) as dataset:
            for strip in extent.split((1, max(1, max_pixel_count // width), width)):
                dataset.write(read_region(strip), 1, window=((strip.start[1], strip.stop[1]), (0, width)))
        with rasterio.open(path) as dataset:
            yield rasterio.band(dataset, 1)
