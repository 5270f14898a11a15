"""Areas in reports when the ground area of a pixel varies over the image."""

import json
import subprocess
import sys

import numpy as np
import pytest
from rasterio import Affine

from tests.support.formats import save_geotiff


def compute_cell_area(south, north, longitude_span):
    """Return the closed-form area in square meters of a cell of the WGS 84 ellipsoid."""
    minor_axis, eccentricity = 6356752.314245, 0.0818191908426
    sines = np.sin(np.radians([south, north]))
    zones = sines / (1 - (eccentricity * sines) ** 2) + np.arctanh(eccentricity * sines) / eccentricity
    return minor_axis**2 / 2 * np.radians(longitude_span) * (zones[1] - zones[0])


@pytest.mark.parametrize("pixel_size", [None, "2m"])
def test_areas_of_global_map_follow_latitude_unless_pixel_size_is_given(tmp_path, pixel_size):
    p_values = np.random.default_rng(0).uniform(0.01, 1, (1, 180, 360)).astype(np.float32)
    p_values[0, 10:70, 20:50] = p_values[0, 85:95, 200:210] = 1e-12
    path = save_geotiff(
        tmp_path / "p.tif", p_values, crs="EPSG:4326", transform=Affine(1, 0, -180, 0, -1, 90)
    )
    options = ["--pixel-size", pixel_size] if pixel_size else []
    command = [sys.executable, "-m", "brightcli", "threshold", path, "--level", "1e-6", "--json", *options]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    expected = [7200, 400] if pixel_size else [compute_cell_area(20, 80, 30), compute_cell_area(-5, 5, 10)]
    assert [region["volume"] for region in report["regions"]] == pytest.approx(expected, rel=1e-3)
    assert report["flagged_volume"] == pytest.approx(sum(expected), rel=1e-3)
