"""Levels against SciPy, and volumes against ground truth."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats

from brightcli import BrightcliError, fuse, subtract, threshold
from tests.support.changes import create_square_mask, generate_arrays, generate_p_values
from tests.support.pairs import generate_noise_field


def test_level_is_inclusive():
    result = threshold(np.float32([[0.25, 0.5, 0.51, np.nan]]), level=0.5)
    assert result.mask.tolist() == [[True, True, False, False]]
    assert result.valid_pixels == 3


@pytest.mark.filterwarnings("ignore:the map shows change")
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 2**32), st.floats(0, 6), st.sampled_from([0.01, 0.05, 0.3]), st.booleans())
def test_false_discovery_control_equals_scipy(seed, sigmas, rate, tied):
    values = generate_p_values(sigmas, seed, side=150)
    values = np.float32(np.ceil(values * 4096) / 4096) if tied else values
    expected = stats.false_discovery_control(values.astype(float), axis=None) <= rate
    np.testing.assert_array_equal(threshold(values, fdr=rate).mask.ravel(), expected)


@pytest.mark.parametrize("sigmas", [3, 4, 8])
@pytest.mark.parametrize("level", [1e-6, 0.2])
def test_volume_matches_ground_truth_at_any_level(sigmas, level):
    result = threshold(generate_p_values(sigmas), level=level)
    assert result.changed_pixels == pytest.approx(3600, rel=0.05)
    assert result.changed_pixels_interval[0] <= 3600 <= result.changed_pixels_interval[1]


def test_volume_includes_isolated_pixels():
    values = generate_p_values(0)
    values[::10, ::10] = 1e-9
    assert threshold(values).changed_pixels == pytest.approx(900, abs=10)


def test_volume_includes_change_with_moderate_p_values():
    values = generate_p_values(0)
    values[50:110, 80:140] = 0.002
    assert threshold(values, level=0.01).changed_pixels == pytest.approx(3600, rel=0.04)


def test_uniform_map_has_empty_mask_and_interval_from_zero():
    for rule in ({}, {"split": True}):
        result = threshold(generate_p_values(0), **rule)
        assert (result.flagged_pixels, result.changed_pixels_interval[0]) == (0, 0)


@pytest.mark.parametrize("size", [8, 60, 150])
def test_split_separates_changed_from_unchanged_pixels(size):
    result = threshold(generate_p_values(8, size=size), split=True).mask
    inside = result[50 : 50 + size, 80 : 80 + size]
    assert inside.mean() > 0.97
    assert result.sum() - inside.sum() <= 0.05 * size**2


def test_single_outlier_does_not_make_split_flag_noise():
    values = generate_p_values(0)
    values[5, 5] = 1e-12
    assert 1 <= threshold(values, split=True).flagged_pixels <= 3


@pytest.mark.parametrize("options", [{"paper": True}, {"bootstrap": "none"}])
def test_basic_map_requires_level_and_has_no_volume(options):
    before, after, _ = generate_arrays(side=128, changed_fraction=0.1)
    basic = subtract(before, after, **options)
    for p_values in (basic, fuse(basic)):
        with pytest.raises(BrightcliError, match="uniform whatever changed"):
            threshold(p_values)
        with pytest.warns(UserWarning, match="uniform whatever changed"):
            assert threshold(p_values, level=0.01).changed_pixels is None


@pytest.mark.parametrize("size", [0, 30])
def test_paper_map_with_training_mask_has_true_volume_in_interval(size):
    truth = create_square_mask(256, 150, size)
    before, after, _ = generate_arrays(truth=truth, sigmas=12)
    training_mask = np.indices(truth.shape)[0] < 128
    p_values = subtract(before, after, paper=True, bootstrap=training_mask)
    result = threshold(p_values, level=0.001)
    assert not p_values.provenance.calibrated
    low, high = result.changed_pixels_interval
    assert low <= size**2 <= high < size**2 + 500


@pytest.mark.parametrize("size", [0, 40])
def test_paper_fusion_of_correlated_noise_has_true_volume(size):
    truth = create_square_mask(300, 100, size)
    scores = generate_noise_field(np.random.default_rng(0), truth.shape, 1.5) + 8 * truth
    result = threshold(fuse(2 * stats.norm.sf(np.abs(scores)), paper=True))
    assert result.changed_pixels == pytest.approx(size**2, rel=0.25, abs=100)
    assert result.changed_pixels_interval[0] <= size**2 <= result.changed_pixels_interval[1]
    assert np.count_nonzero(result.mask & ~ndimage.binary_dilation(truth)) <= 0.15 * size**2


def test_zero_background_of_foreign_map_is_invalid():
    values = generate_p_values(8, size=20)
    is_inside = create_square_mask(300, 30, 200)
    with pytest.warns(UserWarning, match="zeros reach the border"):
        result = threshold(values * is_inside)
    assert result.valid_pixels == is_inside.sum()
    assert result.changed_pixels == pytest.approx(400, rel=0.1)


def test_interior_zeros_of_foreign_map_are_flagged():
    truth = create_square_mask(300, 100, 20)
    result = threshold(generate_p_values(0) * ~truth)
    assert result.valid_pixels == truth.size
    assert result.mask[truth].all()


def test_default_rule_tests_foreground_if_fdr_misses_most_change():
    truth = create_square_mask(256, 100, 40)
    before, after, _ = generate_arrays("float", truth=truth, sigmas=3)
    p_values = subtract(before, after)
    explicit, default = threshold(p_values, fdr=0.05), threshold(p_values)
    assert explicit.mask[truth].mean() < 0.5
    assert default.mask[truth].mean() > 0.7
    assert truth[default.mask].mean() > 0.9
    np.testing.assert_array_equal(threshold(p_values.map).mask, explicit.mask)
