"""Distinguishes rendered images, such as screenshots, from those of a sensor."""

import numpy as np

from brightcli.blocks import Array, Box, Source, crop_source, sample_patches
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.structures import internal_dataclass


@internal_dataclass
class RenderedImageSettings:
    """The tuning constants of `is_noise_free`.

    Attributes:
        sample_pixel_count: The size of the sample.
        min_equal_fraction: The fraction of exactly equal pixels that sensor noise rules out.
    """

    sample_pixel_count: int = 1 << 20
    min_equal_fraction: float = 0.5


_SETTINGS = RenderedImageSettings()


def is_noise_free(before: Source, after: Source) -> bool:
    """Return whether both images are 8-bit and 2-D, and most pixels equal their counterpart or neighbor."""
    if any(source.dtype != np.uint8 or source.spatial_shape[0] > 1 for source in (before, after)):
        return False
    overlap = Box.from_shape(to_shape_zyx(np.minimum(before.spatial_shape, after.spatial_shape)))
    sources = [crop_source(source, overlap) for source in (before, after)]
    first, second = (block.data for block in sample_patches(*sources, budget=_SETTINGS.sample_pixel_count))

    def is_mostly_equal(left: Array, right: Array) -> bool:
        is_equal = np.all(left == right, axis=0)
        return bool(np.count_nonzero(is_equal) > _SETTINGS.min_equal_fraction * is_equal.size)

    if first.shape == second.shape and is_mostly_equal(first, second):
        return True
    return all(is_mostly_equal(data[..., 1:], data[..., :-1]) for data in (first, second))
