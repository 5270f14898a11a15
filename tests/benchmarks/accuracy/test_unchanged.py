import numpy as np
import pytest

from tests.benchmarks.accuracy.unchanged import DISK_SIGMAS, implant_disks
from tests.support.changes import generate_arrays


def test_disks_have_specified_step_and_change_no_other_pixel():
    before, after, _ = generate_arrays()
    implanted, disks = implant_disks(before[None], after[None])
    steps = np.abs(implanted[0].astype(float) - after)
    np.testing.assert_array_equal(steps > 0, disks.sum(axis=0))
    assert steps[steps > 0].mean() == pytest.approx(DISK_SIGMAS * 2 * np.hypot(1, 0.8), rel=0.1)
