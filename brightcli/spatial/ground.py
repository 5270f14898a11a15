"""The position of a raster on the ground, through rasterio. Only georeferenced files import this module."""

import math
import warnings
from functools import cached_property
from typing import Any, Self

import numpy as np
import rasterio
from rasterio import warp
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer, RPCTransformer

from brightcli.blocks import Array
from brightcli.spatial.georeference import (
    CoordinateMap,
    Georeference,
    IncomparableCoordinatesError,
    create_lattice,
)
from brightcli.spatial.spacing import Spacing

_LONLAT_CRS = "EPSG:4326"
_GEOCENTRIC_CRS = "EPSG:4978"
# Pixel areas that agree within this fraction are reported as one: 900 m2 for 30 m pixels in a UTM zone.
_AREA_TOLERANCE = 0.01
_LATTICE_SIDE_LENGTH = 9
_AREA_TABLE_SIDE_LENGTH = 129
_INVERSE_ITERATION_COUNT = 3


class GroundGeoreference(Georeference):
    """The georeference that GDAL reads: a geotransform, or else ground control points, or else RPCs.

    Attributes:
        spacing: The size of a pixel on the ground, at the center of the image if it varies.
        spacing_warning: Why `spacing` is missing or inexact.
    """

    axis_names = ("x", "y")

    def __init__(self, dataset: Any, shape: tuple[int, int]) -> None:
        """Read the georeference of the open rasterio `dataset`, for an image of `shape` (Y, X)."""
        self._crs, self._gcps, self._rpcs = dataset.crs, None, None
        self._matrix: Array | None = None
        if not dataset.transform.is_identity:
            self._matrix = np.reshape(dataset.transform @ rasterio.Affine.translation(0.5, 0.5), (3, 3))
        elif dataset.gcps[0]:
            self._gcps, self._crs = dataset.gcps
        else:
            self._rpcs, self._crs = dataset.rpcs, CRS.from_string(_LONLAT_CRS)
        self._lattice = create_lattice(shape[::-1], _LATTICE_SIDE_LENGTH)
        self._center = self._lattice[-1:] / 2
        self.spacing: Spacing | None = None
        self.spacing_warning: str | None = "the pixel size has no stated unit, so areas are in pixels"
        if self._crs:
            with rasterio.Env():
                authority = self._crs.to_authority()
                self.crs = ":".join(authority) if authority else self._crs.to_proj4() or self._crs.to_wkt()
                self._measure_spacing()
        if self.spacing_warning:
            self.spacing_warning += "; specify --pixel-size"

    def pixel_to_world(self, points: Array) -> Array:
        return self._map_to_world(np.asarray(points, float)[:, :0:-1])

    def find_mapping(self, source: Self) -> CoordinateMap:
        world = self._map_to_world(self._lattice)
        has_one_crs = not (self._crs and source._crs) or self._crs == source._crs
        if self._matrix is not None and source._matrix is not None and has_one_crs:
            matrix: Array = np.linalg.solve(source._matrix, self._matrix)
            is_identity = np.allclose(source._map_to_pixels(world), self._lattice, rtol=0, atol=0.1)
            is_comparable = bool(self._crs) == bool(source._crs) or is_identity
            if is_comparable and np.array_equal(source._wrap_longitudes(world), world):
                return matrix
        if bool(self._crs) != bool(source._crs):
            raise IncomparableCoordinatesError("have different grids, and only one has a coordinate system")
        if not has_one_crs and not _can_transform(self._crs, source._crs):
            raise IncomparableCoordinatesError(
                f"are in unrelated coordinate systems ({self.crs}, {source.crs})"
            )

        def map_points(points: Array) -> Array:
            world = self._map_to_world(points)
            if not has_one_crs:
                world = _transform_coordinates(self._crs, source._crs, world)
            return source._map_to_pixels(source._wrap_longitudes(world))

        return map_points

    def _map_to_world(self, points: Array) -> Array:
        """Map (x, y) pixel indices [N, 2] to coordinates in the image's CRS."""
        if self._matrix is not None:
            return np.asarray(points @ self._matrix[:2, :2].T + self._matrix[:2, 2])
        with (
            rasterio.Env(),
            self._create_transformer() as transformer,
            warnings.catch_warnings(action="ignore"),
        ):
            return np.column_stack(transformer.xy(points[:, 1], points[:, 0]))

    def _map_to_pixels(self, world: Array) -> Array:
        """Invert `_map_to_world`."""
        if self._matrix is not None:
            offsets = world - self._matrix[:2, 2]
            return np.asarray(offsets @ np.linalg.inv(self._matrix[:2, :2]).T)
        with (
            rasterio.Env(),
            self._create_transformer() as transformer,
            warnings.catch_warnings(action="ignore"),
        ):

            def estimate_pixels(coordinates: Array) -> Array:
                rows, columns = transformer.rowcol(*coordinates.T, op=np.positive)
                return np.asarray(np.column_stack([columns, rows]) - 0.5)

            # GDAL fits the two directions separately, so they are not exact inverses of each other.
            points = estimate = estimate_pixels(world)
            for _ in range(_INVERSE_ITERATION_COUNT):
                points = points + estimate - estimate_pixels(self._map_to_world(points))
        return points

    def _create_transformer(self) -> Any:
        if self._rpcs:
            return RPCTransformer(self._rpcs, RPC_HEIGHT=self._rpcs.height_off)
        return GCPTransformer(self._gcps)

    @cached_property
    def _center_longitude(self) -> float:
        return float(self._map_to_world(self._center)[0, 0])

    def _wrap_longitudes(self, world: Array) -> Array:
        """Return `world` with each longitude within half a turn of the image's center."""
        if not (self._crs and self._crs.is_geographic):
            return world
        period = math.tau / self._crs.units_factor[1]
        turn_counts = np.rint((world[:, :1] - self._center_longitude) / period)
        return np.asarray(world - turn_counts * [period, 0])

    def _map_to_lonlat(self, points: Array) -> Array:
        return _transform_coordinates(self._crs, _LONLAT_CRS, self.pixel_to_world(points))

    def _measure_ground_sizes(self, points: Array) -> Array:
        """Return the width and the height [N, 2] on the ellipsoid of the pixels at (x, y), in meters."""

        def map_to_geocentric(offset: tuple[float, float]) -> Array:
            world = self._map_to_world(points + offset)
            return _transform_coordinates(self._crs, _GEOCENTRIC_CRS, np.pad(world, [(0, 0), (0, 1)]))

        # Half a pixel, so that a pixel at a pole or at the limb stays within the domain of the projection.
        row_steps = 2 * (map_to_geocentric((0.25, 0)) - map_to_geocentric((-0.25, 0)))
        column_steps = 2 * (map_to_geocentric((0, 0.25)) - map_to_geocentric((0, -0.25)))
        return _measure_sides(row_steps, column_steps)

    @cached_property
    def _area_table(self) -> Array:
        """The ground area on a lattice with axes (y, x) that spans the image, 0 outside the projection."""
        width, height = (self._lattice[-1] + 1).astype(int).tolist()
        points = create_lattice((height, width), _AREA_TABLE_SIDE_LENGTH)[:, ::-1]
        areas = self._measure_ground_sizes(points).prod(axis=1)
        return np.asarray(np.nan_to_num(areas).reshape(min(height, _AREA_TABLE_SIDE_LENGTH), -1))

    def _compute_ground_areas(self, points: Array) -> Array:
        from scipy.ndimage import map_coordinates

        scales = np.subtract(self._area_table.shape, 1) / np.maximum(self._lattice[-1, ::-1], 1)
        positions = np.asarray(points, float)[:, 1:] * scales
        return np.asarray(map_coordinates(self._area_table, positions.T, order=1, mode="nearest"))

    def _measure_spacing(self) -> None:
        sizes = np.empty((0, 2))
        if _can_transform(self._crs, _GEOCENTRIC_CRS):
            sizes = self._measure_ground_sizes(np.vstack([self._center, self._lattice]))
        sizes = sizes[(sizes > 0).all(axis=1)]
        areas = sizes.prod(axis=1)
        size = None
        if (
            self._matrix is not None
            and not self._crs.is_geographic
            and self._crs.units_factor[0] != "unknown"
        ):
            steps = np.pad(self._matrix[:2, :2].T * self._crs.units_factor[1], [(0, 0), (0, 1)])
            size = _measure_sides(steps[:1], steps[1:])[0]
        if len(sizes):
            self.pixel_to_lonlat, self.spacing_warning = self._map_to_lonlat, None
            if size is None or not np.allclose(areas, size.prod(), rtol=_AREA_TOLERANCE, atol=0):
                size = sizes[0]
                if not np.allclose(areas, areas[0], rtol=_AREA_TOLERANCE / 2, atol=0):
                    self.compute_pixel_areas = self._compute_ground_areas
        elif self._crs.is_projected or self._crs.is_geographic:
            unit = "pixels" if size is None else "the projection's meters"
            self.spacing_warning = f"the coordinates are not on Earth, so areas are in {unit}"
        elif size is not None:  # a local coordinate system
            self.spacing_warning = None
        if size is not None:
            self.spacing = Spacing.from_xyz(size.tolist(), "m")


def _measure_sides(row_steps: Array, column_steps: Array) -> Array:
    """Return (width, height) [N, 2] from edge vectors [N, 3]. Their product is the area, even if sheared."""
    widths = np.linalg.norm(row_steps, axis=1)
    areas = np.linalg.norm(np.cross(row_steps, column_steps), axis=1)
    return np.column_stack([widths, areas / np.where(widths > 0, widths, np.nan)])


def _can_transform(source_crs: Any, target_crs: Any) -> bool:
    """Return whether PROJ relates the systems. An infinite point is in no domain, but is not an error."""
    try:
        with rasterio.Env():
            warp.transform(source_crs, target_crs, [math.inf], [math.inf])
    except Exception:  # rasterio has no public base class for GDAL's errors
        return False
    return True


def _transform_coordinates(source_crs: Any, target_crs: Any, coordinates: Array) -> Array:
    """Transform `coordinates` [N, 2 or 3]. The result is NaN where the transformation is undefined."""
    result = np.full(coordinates.shape, np.nan)
    is_finite = np.isfinite(coordinates).all(axis=1)
    try:
        with rasterio.Env():
            result[is_finite] = np.transpose(
                warp.transform(source_crs, target_crs, *coordinates[is_finite].T)
            )
    except Exception:
        # One point outside the domain fails the call, until GDAL stops reporting such points.
        if len(coordinates) > 1:
            halves = np.array_split(coordinates, 2)
            return np.vstack([_transform_coordinates(source_crs, target_crs, half) for half in halves])
    return np.where(np.isfinite(result), result, np.nan)
