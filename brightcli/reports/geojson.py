"""Regions as a GeoJSON feature collection (RFC 7946), written one feature at a time."""

from typing import IO

import numpy as np

from brightcli.blocks import Array, Box
from brightcli.engine.labeling import Regions
from brightcli.reports.regions import compute_region_columns
from brightcli.reports.serialization import convert_to_json_types, format_json
from brightcli.spatial.calibration import PixelCalibration
from brightcli.spatial.polygons import Polygon, orient_polygon, subdivide_ring, trace_box, trace_polygons
from brightcli.spatial.resampling import PointFunction

# An edge that is straight in the image is curved in longitude and latitude.
MAX_EDGE_LENGTH_PIXELS = 32
# A billionth of a degree is 0.1 mm on the ground.
DECIMAL_COUNT = 9
_MEASUREMENT_CHUNK_SIZE = 50_000


class GeoJsonWriter:
    """Writes the regions of 2-D frames to `file`, which is valid JSON after `finish`."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._separator = "\n"
        file.write('{"type": "FeatureCollection", "features": [')

    def write_regions(self, regions: Regions, calibration: PixelCalibration, frame: int) -> None:
        """Append a feature for each region, whose properties are the columns of the CSV table.

        Coordinates are longitude and latitude if `calibration` provides them, and otherwise pixels.
        """
        pixel_to_lonlat = calibration.georeference.pixel_to_lonlat if calibration.georeference else None
        for start_index in range(0, regions.count, _MEASUREMENT_CHUNK_SIZE):
            indices = slice(start_index, start_index + _MEASUREMENT_CHUNK_SIZE)
            columns = compute_region_columns(regions, indices, calibration, frame)
            for values in zip(*columns.values(), strict=True):
                row = convert_to_json_types(dict(zip(columns, values, strict=True)))
                box = Box((0, row["start_y"], row["start_x"]), (1, row["stop_y"], row["stop_x"]))
                is_rectangle = regions.pixel_counts[row["label"] - 1] == box.size
                polygons = (
                    [trace_box(box)] if is_rectangle else trace_polygons(regions.labels, row["label"], box)
                )
                if pixel_to_lonlat:
                    polygons = _project_polygons(polygons, pixel_to_lonlat)
                feature = {
                    "type": "Feature",
                    "properties": row | {"volume_unit": calibration.volume_unit},
                    "geometry": _create_geometry(polygons),
                }
                self._file.write(self._separator + format_json(feature))
                self._separator = ",\n"

    def close_collection(self) -> None:
        """Write the end of the FeatureCollection. The file stays open."""
        self._file.write("\n]}\n")


def _project_polygons(polygons: list[Polygon], pixel_to_lonlat: PointFunction) -> list[Polygon]:
    """Return `polygons` in longitude and latitude; none if a vertex has no position, as beyond a limb."""
    rings = [subdivide_ring(ring, MAX_EDGE_LENGTH_PIXELS) for polygon in polygons for ring in polygon]
    indices = np.concatenate(rings)[:, ::-1] - 0.5
    points: Array = pixel_to_lonlat(np.pad(indices, [(0, 0), (1, 0)]))
    if not np.isfinite(points).all():
        return []
    # Longitudes stay continuous across the antimeridian, so that a ring does not span the globe.
    points[:, 0] -= 360 * np.rint((points[:, 0] - points[0, 0]) / 360)
    stops = np.cumsum([len(ring) for ring in rings])
    projected = iter(np.split(points.round(DECIMAL_COUNT), stops[:-1]))
    return [[next(projected) for _ in polygon] for polygon in polygons]


def _create_geometry(polygons: list[Polygon]) -> dict[str, object] | None:
    coordinates = [[ring.tolist() for ring in orient_polygon(polygon)] for polygon in polygons]
    if len(coordinates) == 1:
        return {"type": "Polygon", "coordinates": coordinates[0]}
    return {"type": "MultiPolygon", "coordinates": coordinates} if coordinates else None
