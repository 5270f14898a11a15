"""Views of an image on the grid of another."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Block, Box, ShapeZYX, Source, map_blocks
from brightcli.formats import Image
from brightcli.spatial.resampling import GridMapping, resample_source


class GridRelation(NamedTuple):
    """The shape of a target grid, and the mapping from its pixels to those of a source on another grid."""

    spatial_shape: ShapeZYX
    mapping: GridMapping

    def resample_nearest(self, source: Source) -> Source:
        """Return a lazy view of `source` on the target grid, with only values that `source` has."""
        return resample_source(source, self.spatial_shape, self.mapping, interpolation="nearest")

    def resample_exclusion(self, mask: Source) -> Source:
        """Resample the mask of an exclusion, which excludes nothing beyond its own extent."""

        def fill_block(_: Box, block: Block) -> Block:
            return Block(block.fill_invalid(1))

        return map_blocks(fill_block, self.resample_nearest(mask), dtype=np.uint8)


def replace_shape(image: Image, spatial_shape: ShapeZYX) -> Image:
    """Return a view of the metadata of `image` with `spatial_shape`. Its pixels must not be read."""
    view = copy(image)
    view.spatial_shape, view.validity_source = spatial_shape, None
    return view


def repeat_as_series(image: Image, series: Image) -> Image:
    """Return a view in which the single frame of `image` is repeated for each time point of `series`."""
    view = copy(image)
    view.frames = image.frames * len(series.frames)
    view.axes, view.stored_shape = "T" + image.axes, (len(series.frames), *image.stored_shape)
    view.metadata = replace(image.metadata, time_step=series.metadata.time_step)
    return view
