"""The targets of the calibration benchmark, for one seed."""

import numpy as np
import pytest

from brightcli import fuse, threshold
from tests.benchmarks.calibration.measurements import (
    RATIO_BOUNDS,
    compute_false_positive_ratios,
    compute_null_maps,
    detect,
    has_empty_mask,
    measure_volume_error,
    subtract,
)
from tests.support.pairs import CONDITIONS, make_pair

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_uniform(null_map, name):
    for ratio, (lower, upper) in zip(compute_false_positive_ratios(null_map), RATIO_BOUNDS, strict=True):
        assert lower <= ratio <= upper, name


@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
class TestEachCondition:
    def test_null_maps_are_uniform_and_their_masks_empty(self, condition):
        maps = compute_null_maps(condition, 0, side=384)
        for name, null_map in maps.items():
            assert_uniform(null_map, name)
        assert has_empty_mask(maps["subtract"])
        assert not detect(*make_pair(condition, 0, side=256)[:2]).mask.any()

    def test_volume_matches_ground_truth(self, condition):
        before, after, truth = make_pair(condition, 0, 0.1, side=384)
        pixel_map = subtract(before, after)
        for p_value_map, tolerance in ((pixel_map, 0.05), (fuse(pixel_map), 0.1)):
            error, is_covered = measure_volume_error(p_value_map, truth)
            assert abs(error) <= tolerance
            assert is_covered


@pytest.mark.parametrize("name", ["noise 0.5", "Poisson stars", "noise blurred 1.5"])
def test_null_map_is_uniform_for_image_larger_than_sample(name):
    pixel_map = subtract(*make_pair(CONDITIONS[name], 0, side=1536)[:2])
    for null_map in (pixel_map, fuse(pixel_map)):
        assert_uniform(null_map, name)
        assert has_empty_mask(null_map)


def test_volume_matches_ground_truth_for_image_larger_than_sample():
    before, after, truth = make_pair(CONDITIONS["60% zero background"], 5, 0.02, side=2000)
    error, is_covered = measure_volume_error(subtract(before, after), truth)
    assert abs(error) <= 0.05
    assert is_covered


@pytest.mark.parametrize(("name", "seed"), [("color", 102), ("3-D", 100)])
def test_faint_change_over_a_quarter_is_not_absorbed_by_null_model(name, seed):
    before, after, truth = make_pair(CONDITIONS[name], seed, 0.25, sigmas=3)
    assert abs(measure_volume_error(subtract(before, after), truth)[0]) <= 0.15


@pytest.mark.parametrize("name", ["noise 2", "16-bit, hot pixels"])
@pytest.mark.parametrize("changed_image", ["before", "after"])
def test_default_masks_contain_small_defect(name, changed_image):
    truth = np.zeros((512, 512), bool)
    truth[200:203, 300:303] = True
    before, after, _ = make_pair(CONDITIONS[name], 0, sigmas=10, truth=truth, changed_image=changed_image)
    assert threshold(subtract(before, after)).mask[0, 201, 301]
    assert detect(before, after).mask[0, 201, 301]
