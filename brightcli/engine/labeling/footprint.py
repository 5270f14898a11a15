"""Binary erosion by a disk or ball, for the minimum-width filter. Like `runs`, it requires only NumPy."""

import math
from itertools import product

import numpy as np

from brightcli.blocks import Mask, ShapeZYX
from brightcli.blocks.geometry import to_shape_zyx


class BallFootprint:
    """A disk (in a volume, a ball) of diameter ceil(`width`), cropped to at most `spatial_shape`.

    Diameters 2 and 3 give squares. From 4 on the corners are excluded, so the width of a diagonal line is
    also measured perpendicular to it.

    Attributes:
        radius: The halo, in pixels, that `erode` requires.
    """

    def __init__(self, width: float, spatial_shape: ShapeZYX) -> None:
        diameter = math.ceil(width)
        self._shape = to_shape_zyx(min(diameter, size) for size in spatial_shape)
        self.radius = to_shape_zyx(size // 2 for size in self._shape)
        z, y, x = (np.arange(size) - (size - 1) / 2 for size in self._shape)
        squared_distances = np.add.outer(np.add.outer(z**2, y**2), x**2)
        chord_lengths = (squared_distances <= diameter**2 / 4).sum(axis=2)
        rows = product(range(len(z)), range(len(y)))
        # (length, z, y) of each row of the footprint, shortest first.
        self._chords = sorted((int(chord_lengths[row]), *row) for row in rows if chord_lengths[row])

    def erode(self, mask: Mask) -> Mask:
        """Return the centers at which the footprint lies inside `mask[Z, Y, X]`; the exterior is False."""
        eroded = np.zeros_like(mask)
        plane_count, row_count, column_count = (
            size - footprint_size + 1 for size, footprint_size in zip(mask.shape, self._shape, strict=True)
        )
        if min(plane_count, row_count, column_count) < 1:
            return eroded

        def get_window(array: Mask, z: int, y: int, x: int) -> Mask:
            return array[z : z + plane_count, y : y + row_count, x : x + column_count]

        interior = get_window(eroded, *self.radius)
        interior[...] = True
        # `segment_starts` is True where `length` consecutive pixels along x are True.
        segment_starts, length = mask, 1
        for chord_length, z, y in self._chords:
            while length < chord_length:
                step = min(length, chord_length - length)
                segment_starts = segment_starts[..., :-step] & segment_starts[..., step:]
                length += step
            interior &= get_window(segment_starts, z, y, (self._shape[2] - chord_length) // 2)
            if not interior.any():
                break
        return eroded
