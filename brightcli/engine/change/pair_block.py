"""One block of a standardized pair, with the filtered images that several stages share."""

from functools import cached_property

import numpy as np

from brightcli.blocks import Array, Block, Mask, intersect_valid_masks
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.change.filters import BlockFilters, FilterGeometry, filter_gradient
from brightcli.engine.change.standardization import MAX_MAGNITUDE, Standardizer
from brightcli.engine.change.training import Coordinates, gather_pixels

# The sigmas of the two successive Gaussians that split an image into fine, medium and coarse structure.
BAND_SCALES = (1.0, 2.8)


class ImageBlock:
    """A block of one image. Its arrays have the shape [C, Z, Y, X].

    Attributes:
        channels: The standardized channels.
        values: What the model compares: `channels`, or their projection if there are many.
        clipping: The clipped ones of `values`, if any.
    """

    def __init__(self, block: Block, standardizer: Standardizer, filters: BlockFilters) -> None:
        self.channels = standardizer.standardize(block)
        self.values = standardizer.project(self.channels)
        self.clipping = standardizer.find_clipping(block)
        self._filters = filters

    @cached_property
    def smoothed(self) -> Array:
        """The values without their fine band."""
        return self._filters.smooth(self.values, BAND_SCALES[0])

    def compute_fine_band(self) -> Array:
        """Return the values minus `smoothed`."""
        return np.asarray(self.values - self.smoothed)

    @cached_property
    def reduced(self) -> Array:
        """`smoothed` on the reduced grid."""
        filters = self._filters
        return self.smoothed if filters.reduction_factor == 1 else filters.reduce(self.values, BAND_SCALES[0])

    @cached_property
    def reduced_coarse(self) -> Array:
        """The values without their fine and medium bands, on the reduced grid."""
        return self._filters.smooth_reduced(self.reduced, BAND_SCALES[1])

    @cached_property
    def reduced_medium_band(self) -> Array:
        """`reduced` minus `reduced_coarse`."""
        return np.asarray(self.reduced - self.reduced_coarse)

    def compute_kernel_term(self, index: int) -> Array:
        """Return the term `index` of: the fine band, the medium band, and the gradient along z, y and x."""
        if index > 1:
            return filter_gradient(self.smoothed, index - 2)
        return self._filters.expand(self.reduced_medium_band) if index else self.compute_fine_band()


class PairBlock:
    """The same block of BEFORE and AFTER, or their training sample.

    Attributes:
        images: BEFORE and AFTER.
        coordinates: The position of each pixel in the image.
        filters: Filters that exclude the pixels that are invalid in either image.
        seams: The columns near the seams of a mosaic, in which the prediction is meaningless.
    """

    def __init__(
        self,
        blocks: list[Block],
        standardizers: tuple[Standardizer, Standardizer],
        coordinates: Coordinates,
        geometry: FilterGeometry,
    ) -> None:
        valid = intersect_valid_masks(*blocks)
        shape = to_shape_zyx(blocks[0].data.shape[1:])
        self.filters = BlockFilters(geometry, shape, None if valid is None or valid.all() else valid[0])
        self.images = [ImageBlock(*pair, self.filters) for pair in zip(blocks, standardizers, strict=True)]
        self.coordinates = coordinates
        self.seams: list[slice] = []
        self._blocks = blocks

    def gather_reduced(self, values: Array, points: Array) -> Array:
        """Return `values` of the reduced grid at the flat indices `points` of the block."""
        return gather_pixels(self.filters.expand(values), points)

    def find_opacity_changes(self) -> Mask:
        """Return [Z, Y, X]: where the last channels differ by more than 2% of the larger value."""
        before, after = (block.fill_invalid(0)[-1].astype(np.float32) for block in self._blocks)
        return np.asarray(np.abs(after - before) > 0.02 * np.maximum(before, after))

    @cached_property
    def is_filled(self) -> Mask | None:
        """[Z, Y, X]: the pixels with a fill value in both images: zero, or far beyond the scene's range."""
        before, after = (block.data for block in self._blocks)
        filled = None
        if not before[0].all() and not after[0].all():
            filled = ~(before.any(axis=0) | after.any(axis=0))
        values = self.images[0].values
        if len(before) == len(after) and max(values.max(), -values.min()) > MAX_MAGNITUDE / 200:
            is_extreme = (np.abs(values[0]) > MAX_MAGNITUDE / 200) & (before == after).all(axis=0)
            filled = is_extreme if filled is None else filled | is_extreme
        return filled
