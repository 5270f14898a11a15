"""The WCS of a FITS image, through astropy. Only files that have one import this module."""

import warnings
from typing import Any, Self

import numpy as np
from astropy.wcs.utils import wcs_to_celestial_frame

from brightcli.blocks import Array
from brightcli.spatial.georeference import CoordinateMap, Georeference, IncomparableCoordinatesError

# In pixels. The inverse of a distortion polynomial diverges far from the image.
_MAX_INVERSE_ERROR = 0.01


class SkyGeoreference(Georeference):
    """The world coordinates of the first two axes of a FITS image, which are usually celestial."""

    def __init__(self, wcs: Any) -> None:
        """Wrap an `astropy.wcs.WCS` of two axes."""
        self._wcs = wcs
        self.axis_names = tuple(name.split("-")[0].strip().lower() for name in wcs.wcs.ctype)
        self._axis_order = [wcs.wcs.lng, wcs.wcs.lat] if wcs.has_celestial else [0, 1]
        if wcs.has_celestial:
            self.pixel_to_lonlat = lambda points: self.pixel_to_world(points)[:, self._axis_order]

    def pixel_to_world(self, points: Array) -> Array:
        return np.asarray(self._wcs.all_pix2world(np.asarray(points, float)[:, :0:-1], 0))

    def find_mapping(self, source: Self) -> CoordinateMap:
        frame, source_frame = self._find_frame(), source._find_frame()
        if not (frame is not None and source_frame is not None) and self._list_axes() != source._list_axes():
            axes = " and ".join(", ".join(item._list_axes()) for item in (self, source))
            raise IncomparableCoordinatesError(f"have different world axes ({axes})")

        def map_points(points: Array) -> Array:
            world = self._wcs.all_pix2world(points, 0)[:, self._axis_order]
            if frame is not None and source_frame is not None and not frame.is_equivalent_frame(source_frame):
                from astropy.coordinates import SkyCoord

                position = SkyCoord(*world.T, unit="deg", frame=frame)
                converted = position.transform_to(source_frame, merge_attributes=False).spherical
                world = np.column_stack([converted.lon.deg, converted.lat.deg])
            return source._map_to_pixels(world[:, source._axis_order])

        return map_points

    def _list_axes(self) -> list[str]:
        return [f"{self.axis_names[axis]} {self._wcs.wcs.cunit[axis]}".strip() for axis in self._axis_order]

    def _find_frame(self) -> Any:
        """Return the astropy frame of equatorial or galactic axes, and None for any others."""
        # astropy takes ecliptic axes with a RADESYS for equatorial ones.
        if self.axis_names[self._axis_order[0]] not in ("ra", "glon"):
            return None
        try:
            return wcs_to_celestial_frame(self._wcs)
        except ValueError:
            return None

    def _map_to_pixels(self, world: Array) -> Array:
        points: Array = self._wcs.wcs_world2pix(world, 0)
        if not self._wcs.has_distortion:
            return points
        with warnings.catch_warnings(action="ignore"):
            distorted = self._wcs.all_world2pix(world, 0, quiet=True, adaptive=True)
            errors = np.abs(self._wcs.pix2foc(distorted, 0) - points)
        return np.asarray(np.where(errors < _MAX_INVERSE_ERROR, distorted, np.nan))
