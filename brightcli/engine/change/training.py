"""The part of a pair that the model is fitted to: all of a small image, patches of a large one."""

import math
from functools import cached_property
from itertools import product

import numpy as np

from brightcli.blocks import Array, Block, Box, Mask, ShapeZYX, Source, intersect_valid_masks
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.blocks.sampling import sample_mosaic, select_symmetrically
from brightcli.engine.change.filters import FilterGeometry, dilate_box, erode_box
from brightcli.structures import internal_dataclass

type Coordinates = tuple[Array, Array, Array]


@internal_dataclass
class SamplingParameters:
    """The size of the training sample.

    Attributes:
        max_complete_pixel_count: A single-channel 2-D image up to this size is its own sample.
        mosaic_pixel_count: The size of the sample of a larger image.
        max_channel_count: With more channels, the pixel and point counts shrink in proportion.
        point_count: The approximate number of points in each regression. A volume has twice as many.
        margin_radius: Pixels this close to the seam between two patches only provide context.
        patch_margin_count: The side of a patch, as a multiple of the margin.
    """

    max_complete_pixel_count: int = 1 << 20
    mosaic_pixel_count: int = 1 << 19
    max_channel_count: int = 3
    point_count: int = 12_000
    margin_radius: int = 6
    patch_margin_count: int = 8


def compute_coordinates(boxes: list[Box], stacking_axis: int, spatial_shape: ShapeZYX) -> Coordinates:
    """Return the z, y and x of the pixels in `boxes`, scaled to (-1, 1) over the image.

    The arrays broadcast to the shape of the boxes concatenated along `stacking_axis`.
    """
    lengths = np.array([box.shape[stacking_axis] for box in boxes])
    starts = np.array([box.start for box in boxes], np.float32)
    starts[:, stacking_axis] -= lengths.cumsum() - lengths
    shape = list(boxes[0].shape)
    shape[stacking_axis] = int(lengths.sum())
    offsets = starts.repeat(lengths, axis=0) if len(boxes) > 1 else starts
    offsets = offsets.T.reshape(3, *(-1 if axis == stacking_axis else 1 for axis in range(3)))
    axes = zip(np.indices(shape, np.float32, sparse=True), offsets, spatial_shape, strict=True)
    z, y, x = ((2 * index + 1) / size + (2 * offset / size - 1) for index, offset, size in axes)
    return z, y, x


@internal_dataclass
class TrainingSample:
    """The same pixels of one or more images, arranged so that filters apply to them as to a block.

    Attributes:
        blocks: One block for each image.
        geometry: The geometry of the images.
        coordinates: The position of each pixel in the image, as in `compute_coordinates`.
        valid: [Z, Y, X]: the pixels that are valid in all images, or None if all are.
        core: [Z, Y, X]: the valid pixels whose neighbors in the sample are their neighbors in the image.
        point_count: The approximate number of `points`.
    """

    blocks: list[Block]
    geometry: FilterGeometry
    coordinates: Coordinates
    valid: Mask | None
    core: Mask
    point_count: int

    @classmethod
    def read(
        cls,
        sources: list[Source],
        geometry: FilterGeometry,
        parameters: SamplingParameters | None = None,
        min_margins: ShapeZYX = (0, 0, 0),
    ) -> TrainingSample:
        """Read the sample of `sources`. Its `core` is empty only if no pixel is valid.

        `min_margins` are the radii of any wider filter that will be applied to the sample.
        """
        parameters = parameters or SamplingParameters()
        channel_count = max(source.channel_count for source in sources)
        reduction = min(max(channel_count / parameters.max_channel_count, 1), 32)
        # Memory grows with each channel, and without a reduced grid for the smooth fields of the model.
        memory_factor = min(max((1 + channel_count) / 2.35, 1), 32) * (
            1.4 if geometry.reduced is geometry else 1
        )
        is_complete = sources[0].pixel_count * memory_factor <= parameters.max_complete_pixel_count
        budget = sources[0].pixel_count if is_complete else round(parameters.mosaic_pixel_count / reduction)
        margins = geometry.get_radii(parameters.margin_radius)
        sides = np.maximum(margins, 1) * parameters.patch_margin_count
        patch_shape = to_shape_zyx(np.maximum(sides, np.multiply(min_margins, 4)))
        margins = to_shape_zyx(np.maximum(margins, min_margins))
        blocks, boxes = sample_mosaic(sources, budget, patch_shape)

        intersection = intersect_valid_masks(*blocks)
        valid = None if intersection is None or intersection.all() else intersection[0]
        core = np.concatenate([_mark_core(box, margins, geometry.spatial_shape) for box in boxes], axis=1)
        if valid is not None:
            core &= valid
            core = core if 8 * np.count_nonzero(core) > np.count_nonzero(valid) else valid
        is_volume = min(geometry.spatial_shape) > 1
        point_count = round(parameters.point_count * (1 + is_volume) / min(reduction, 6))
        return cls(
            blocks, geometry, compute_coordinates(boxes, 1, geometry.spatial_shape), valid, core, point_count
        )

    @property
    def shape(self) -> ShapeZYX:
        """The shape of the blocks."""
        return to_shape_zyx(self.core.shape)

    @property
    def is_complete(self) -> bool:
        """Whether the sample is the whole image."""
        return self.shape == self.geometry.spatial_shape and self.coordinates[2].shape[1] == 1

    @cached_property
    def is_constant(self) -> list[Mask]:
        """For each image, [Z, Y, X]: the pixels that equal their nearest neighbors in every channel."""
        radii = self.geometry.get_radii(1)
        masks = []
        for block in self.blocks:
            values = block.data
            if values.dtype not in (np.uint8, np.uint16, np.int16):
                values = block.fill_invalid(0).astype(np.float64)
            masks.append((dilate_box(values, radii) == erode_box(values, radii)).all(axis=0))
        return masks

    @cached_property
    def informative(self) -> Mask:
        """The core without the areas that are constant in all images, which say nothing about noise."""
        informative: Mask = self.core & ~np.logical_and.reduce(self.is_constant)
        return informative if informative.any() else self.core

    @cached_property
    def points(self) -> Array:
        """The flat indices of a regular subsample of the informative pixels."""
        return self.subsample(self.informative, self.point_count)

    def subsample(self, mask: Mask, count: int) -> Array:
        """Return the flat indices of at most about `count` evenly distributed pixels of `mask`."""
        axis_count = max(sum(size > 8 for size in self.shape), 1)
        stride = max(int((np.count_nonzero(mask) / count) ** (1 / axis_count)), 1)
        # An odd stride does not alias with JPEG blocks or Bayer patterns.
        stride -= (stride + 1) % 2
        # Positions in the image, not in the mosaic, select the same pixels for any order of the axes.
        axes = zip(self.coordinates, self.geometry.spatial_shape, strict=True)
        indices = [((coordinates + 1) * (size / 2)).astype(np.int64) for coordinates, size in axes]
        lattice = mask.copy()
        for axis_indices, size in zip(indices, self.shape, strict=True):
            if size > 8:
                lattice &= axis_indices % stride == stride // 2
        points = np.flatnonzero(lattice if lattice.any() else mask)
        positions = np.unravel_index(points, self.shape)
        point_indices = np.array([np.broadcast_to(each, self.shape)[positions] for each in indices])
        return select_symmetrically(points, point_indices, count)

    def find_neighborhoods(self, points: Array) -> Array:
        """Return the flat indices [K, N] of the nearest neighbors of `points`, including each point.

        The point itself replaces a neighbor that is invalid.
        """
        indices = np.unravel_index(points, self.shape)
        axis_offsets = []
        for axis, radius in enumerate(self.geometry.get_radii(1)):
            shifted = indices[axis] + np.arange(-radius, radius + 1)[:, None]
            axis_offsets.append(shifted.clip(0, self.shape[axis] - 1) * math.prod(self.shape[axis + 1 :]))
        neighbors = np.array([z + y + x for z, y, x in product(*axis_offsets)])
        return neighbors if self.valid is None else np.where(self.valid.take(neighbors), neighbors, points)


def gather_pixels(values: Array, indices: Array) -> Array:
    """Return the values [..., *indices.shape] at the flat pixel `indices` of an array [..., Z, Y, X]."""
    flattened = values.reshape(*values.shape[:-3], -1)
    return np.asarray(flattened.take(indices, axis=-1))


def _mark_core(box: Box, margins: ShapeZYX, spatial_shape: ShapeZYX) -> Mask:
    if box.shape == spatial_shape:
        return np.ones(box.shape, bool)
    core = np.zeros(box.shape, bool)
    # Patches are concatenated along y, so that axis has seams even where a patch spans the image.
    spans = zip(box.shape, spatial_shape, margins, (False, True, False), strict=True)
    slices = [
        slice(min(margin, (side - 1) // 2), max(side - margin, side // 2 + 1))
        if side < size or has_seam
        else slice(None)
        for side, size, margin, has_seam in spans
    ]
    core[tuple(slices)] = True
    return core
