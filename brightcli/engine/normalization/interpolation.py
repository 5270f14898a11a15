"""Linear interpolation of coefficients from a coarse grid to the pixels of an image."""

import numpy as np

from brightcli.blocks import Array, Box, ShapeZYX, Source
from brightcli.blocks.geometry import to_shape_zyx


class BlockInterpolator:
    """Interpolates `grid`, whose cells evenly divide an image of `spatial_shape`, to the pixels in `box`.

    Beyond the centers of the outermost cells, values are extrapolated.
    """

    def __init__(self, grid: Source, spatial_shape: ShapeZYX, box: Box) -> None:
        indices, fractions = [], []
        for cell_count, length, start, stop in zip(grid.spatial_shape, spatial_shape, *box, strict=True):
            positions = (np.arange(start, stop) + 0.5) * (cell_count / length) - 0.5
            lower = np.floor(positions).clip(0, max(cell_count - 2, 0))
            indices.append(lower.astype(np.intp))
            fractions.append(positions - lower)
        first = to_shape_zyx(int(axis[0]) for axis in indices)
        last = to_shape_zyx(np.minimum([axis[-1] + 2 for axis in indices], grid.spatial_shape))
        values = grid.read(Box(first, last)).data
        for axis in (0, 2):
            offsets: Array = indices[axis] - first[axis]
            base, upper = (values.take(index, axis + 1, mode="clip") for index in (offsets, offsets + 1))
            weights = fractions[axis].reshape(-1, *[1] * (2 - axis))
            values = base + weights * (upper - base)
        self._rows = values
        self._row_steps = np.diff(values, axis=2, append=values[:, :, -1:])
        self._row_indices, self._row_fractions = indices[1] - first[1], fractions[1][:, None]

    def interpolate_rows(self, channel: int, plane: int, rows: slice) -> Array:
        """Return a new float64 array [Y, X] for `plane` and `rows`, which are relative to the box."""
        indices = self._row_indices[rows]
        values: Array = self._row_steps[channel, plane].take(indices, axis=0)
        values *= self._row_fractions[rows]
        values += self._rows[channel, plane].take(indices, axis=0)
        return values
