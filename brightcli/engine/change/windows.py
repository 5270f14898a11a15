"""The neighborhoods over which `fuse` combines p-values."""

from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, ShapeZYX
from brightcli.blocks.geometry import to_shape_zyx
from brightcli.engine.change.filters import filter_separable
from brightcli.provenance import Provenance
from brightcli.settings import Window


class Neighborhood(NamedTuple):
    """A cross or a box, with its radius along z, y and x."""

    is_cross: bool
    radii: ShapeZYX

    @classmethod
    def from_window(cls, window: Window, spatial_shape: ShapeZYX, in_plane: bool = False) -> Neighborhood:
        """Return `window` for an image of `spatial_shape`, without the z axis if `in_plane` is set."""
        radius = window // 2 if isinstance(window, int) else int(window == "cross")
        sizes = (1, *spatial_shape[1:]) if in_plane else spatial_shape
        return cls(window == "cross", to_shape_zyx(radius if size > 1 else 0 for size in sizes))

    @property
    def size(self) -> int:
        """The pixel count."""
        sides = 2 * np.array(self.radii) + 1
        return int(sides.sum() - 2 if self.is_cross else sides.prod())

    def sum_values(self, values: Array) -> Array:
        """Return the sum of float `values` [..., Z, Y, X] over each pixel's neighborhood within the array."""
        import cv2

        if not self.is_cross:
            kernels = [np.ones(2 * radius + 1, np.float32) for radius in self.radii]
            return filter_separable(values, kernels, cv2.BORDER_CONSTANT)
        total = values.copy()
        for axis in np.flatnonzero(self.radii).tolist():
            sums, terms = total.swapaxes(axis - 3, 0), values.swapaxes(axis - 3, 0)
            sums[1:] += terms[:-1]
            sums[:-1] += terms[1:]
        return total


def list_neighborhoods(provenance: Provenance, spatial_shape: ShapeZYX) -> list[Neighborhood]:
    """Return the neighborhoods over which a map has been fused."""
    return [
        Neighborhood.from_window(window, spatial_shape, in_plane)
        for windows, in_plane in ((provenance.windows, False), (provenance.in_plane_windows, True))
        for window in windows
    ]
