"""The physical size of a pixel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array
from brightcli.spatial.units import METERS_PER_UNIT


class Spacing(NamedTuple):
    """The side lengths of a pixel in `unit`. `z` is None for a 2-D image of unknown thickness."""

    z: float | None
    y: float
    x: float
    unit: str

    @classmethod
    def from_xyz(cls, sizes: Sequence[float], unit: str) -> Spacing:
        """Return the spacing with the sizes (x, y) or (x, y, z)."""
        x, y, *z = sizes
        return cls(z[0] if z else None, y, x, unit)

    @classmethod
    def from_affine(cls, affine: Array, unit: str) -> Spacing:
        """Return the voxel size of a 4 x 4 matrix on (x, y, z, 1), to the precision of float32."""
        # QR orthogonalizes the axes, so that the product of the sizes is also the volume of a sheared voxel.
        _, triangular = np.linalg.qr(affine[:3, :3])
        x, y, z = (float(f"{abs(size):.7g}") for size in np.diag(triangular))
        return cls(z or None, y, x, unit)

    @property
    def xyz(self) -> tuple[float, ...]:
        """(x, y) or (x, y, z): the order of `--pixel-size` and of reports."""
        return (self.x, self.y) if self.z is None else (self.x, self.y, self.z)

    @property
    def pixel_volume(self) -> float:
        """The area or volume of one pixel, in `volume_unit`."""
        return math.prod(self.xyz)

    @property
    def volume_unit(self) -> str:
        """The unit of `pixel_volume`, such as "um2" or "mm3"."""
        return f"{self.unit}{len(self.xyz)}"

    def convert_unit(self, unit: str) -> Spacing:
        """Return the same spacing in `unit`. Both units must be in `METERS_PER_UNIT`."""
        factor = METERS_PER_UNIT[self.unit] / METERS_PER_UNIT[unit]
        return Spacing(self.z and self.z * factor, self.y * factor, self.x * factor, unit)
