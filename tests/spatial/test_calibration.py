"""The conversion of pixel counts and indices to physical sizes and world coordinates."""

import numpy as np
import pytest
from nibabel.affines import apply_affine

from brightcli.spatial.calibration import PixelCalibration
from brightcli.spatial.georeference import VolumeGeoreference
from brightcli.spatial.spacing import Spacing


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [
        (None, (None, 1, "px")),
        (Spacing.from_xyz((2, 3), "m"), ((2, 3), 6, "m2")),
        (Spacing.from_xyz((2, 3, 4), "um"), ((2, 3, 4), 24, "um3")),
    ],
)
def test_pixel_volume_and_unit(spacing, expected):
    calibration = PixelCalibration(spacing)
    assert (calibration.pixel_size, calibration.pixel_volume, calibration.volume_unit) == expected


def test_unit_conversion_scales_every_axis():
    assert Spacing(3, 2, 1, "ft").convert_unit("in").xyz == pytest.approx((12, 24, 36))


def test_affine_georeference_matches_nibabel():
    rng = np.random.default_rng(0)
    affine = np.vstack([rng.normal(size=(3, 4)), [0, 0, 0, 1]])
    indices_zyx = rng.integers(0, 100, (10, 3))
    coordinates = VolumeGeoreference(affine, "mm").pixel_to_world(indices_zyx)
    np.testing.assert_allclose(coordinates, apply_affine(affine, indices_zyx[:, ::-1]))
