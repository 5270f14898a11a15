"""The position of an image in a world coordinate system."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np

from brightcli.blocks import Array
from brightcli.spatial.units import METERS_PER_UNIT

type PointFunction = Callable[[Array], Array]
# Takes pixel indices of one grid to those of another, as `resampling.resample_source` describes.
type CoordinateMap = Array | PointFunction


class IncomparableCoordinatesError(Exception):
    """Two georeferences cannot be related. The message continues "A and B ..."."""


class Georeference(ABC):
    """A mapping from pixel indices to world coordinates.

    Attributes:
        axis_names: The names of the world axes.
        crs: The name of the coordinate reference system, if the file gives one.
        pixel_to_lonlat: Like `pixel_to_world`, but returns (longitude, latitude) in degrees: in WGS 84, or in
            the image's celestial frame. None if the image is located neither on Earth nor on the sky.
        compute_pixel_areas: Takes the points of `pixel_to_world`, and returns the ground area of the pixel at
            each in square meters. None unless that area varies over the image.
    """

    axis_names: tuple[str, ...]
    crs: str | None = None
    pixel_to_lonlat: PointFunction | None = None
    compute_pixel_areas: PointFunction | None = None

    @abstractmethod
    def pixel_to_world(self, points: Array) -> Array:
        """Map (z, y, x) pixel indices [N, 3] to world coordinates [N, axis count], NaN where undefined.

        The center of the first pixel is 0.
        """

    @abstractmethod
    def find_mapping(self, source: Self) -> CoordinateMap:
        """Return the mapping from this image's pixel indices to those of `source`.

        It is a 4 x 4 matrix on (x, y, z, 1), a 3 x 3 matrix on (x, y, 1), or a function on (x, y) [N, 2].

        Raises:
            IncomparableCoordinatesError: The world coordinates have different meanings.
        """


class VolumeGeoreference(Georeference):
    """The position of a volume in a scanner or an atlas, with NIfTI's axes: right, anterior and superior.

    Attributes:
        affine: The invertible 4 x 4 matrix from the indices (x, y, z, 1) to coordinates in `unit`.
        unit: A key of `METERS_PER_UNIT`.
    """

    axis_names = ("x", "y", "z")

    def __init__(self, affine: Array, unit: str) -> None:
        self.affine, self.unit = affine, unit

    def pixel_to_world(self, points: Array) -> Array:
        indices = np.asarray(points, float)[:, ::-1]
        return np.asarray(indices @ self.affine[:3, :3].T + self.affine[:3, 3])

    def find_mapping(self, source: Self) -> CoordinateMap:
        scale = METERS_PER_UNIT[self.unit] / METERS_PER_UNIT[source.unit]
        converted = np.diag([scale, scale, scale, 1]) @ self.affine
        return np.asarray(np.linalg.solve(source.affine, converted))


def create_lattice(shape: tuple[int, ...], max_side_length: int) -> Array:
    """Return evenly spaced indices [N, len(shape)] that include the corners of an array of `shape`."""
    nodes = [np.linspace(0, length - 1, min(length, max_side_length)) for length in shape]
    mesh = np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1)
    return mesh.reshape(-1, len(shape))
