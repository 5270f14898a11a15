"""fuse against SciPy's Fisher's method."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats

from brightcli import BrightcliError, fuse, subtract, threshold
from tests.support.changes import generate_arrays


def generate_uniform_map(shape, seed=0):
    return 1 - np.random.default_rng(seed).random(shape, np.float32)


def test_two_maps_match_closed_form():
    result = fuse(np.float32([[0.1]]), np.float32([[0.2]]), paper=True).map
    assert result[0, 0] == pytest.approx(0.02 * (1 - np.log(0.02)))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(2, 80), st.integers(0, 2**32))
def test_paper_formula_equals_scipy(count, seed):
    maps = generate_uniform_map((count, 5, 6), seed)
    expected = stats.combine_pvalues(maps.astype(float), axis=0).pvalue
    np.testing.assert_allclose(fuse(*maps, paper=True).map, expected, rtol=2e-4)


@pytest.mark.parametrize("shape", [(9, 11), (4, 5, 6)])
@pytest.mark.parametrize("window", ["cross", 3, 5])
def test_window_combines_only_valid_neighbors(shape, window):
    values = np.where(generate_uniform_map(shape, 1) < 0.15, np.nan, generate_uniform_map(shape))
    cross = ndimage.generate_binary_structure(len(shape), 1)
    expected = ndimage.generic_filter(
        values.astype(float),
        lambda neighbors: stats.combine_pvalues(neighbors[~np.isnan(neighbors)]).pvalue,
        footprint=cross if window == "cross" else np.ones([window] * len(shape)),
        mode="constant",
        cval=np.nan,
    )
    expected[np.isnan(values)] = np.nan
    np.testing.assert_allclose(fuse(values, window=window, paper=True).map, expected, rtol=2e-4)


def test_map_fused_with_itself_is_unchanged():
    values = generate_uniform_map((400, 400))
    np.testing.assert_allclose(fuse(values, values).map, values, atol=0.01)
    assert fuse(values, values, paper=True).flatness["0.01"] > 0.03


def test_window_makes_weak_patch_significant():
    scores = np.random.default_rng(0).normal(size=(300, 300))
    scores[100:140, 100:140] += 1.5
    values = stats.norm.sf(scores)
    with pytest.warns(UserWarning, match="try fuse first"):
        assert threshold(values, fdr=0.001).flagged_pixels == 0
    assert threshold(fuse(values, window=5)).mask[100:140, 100:140].mean() > 0.9


def test_many_small_changes_are_not_fitted_as_correlated_noise():
    values = generate_uniform_map((300, 300))
    truth = ndimage.binary_dilation(generate_uniform_map((300, 300), 1) < 0.004, np.ones((2, 3)))
    values[truth] *= 0.002
    assert threshold(fuse(values)).mask[truth].mean() > 0.9


@pytest.mark.parametrize("window", ["cross", 7, 9])
def test_map_of_only_low_p_values_keeps_them(window):
    assert np.median(fuse(generate_uniform_map((100, 100)) * 1e-6, window=window).map) < 1e-5


@pytest.mark.parametrize("operation", [fuse, threshold])
@pytest.mark.parametrize(
    "image",
    [
        np.uint8(255 * generate_uniform_map((9, 9))),
        generate_uniform_map((9, 9)) - 0.5,
        2 * generate_uniform_map((9, 9)),
    ],
)
def test_values_that_are_not_probabilities_are_rejected(operation, image):
    with pytest.raises(BrightcliError, match="not a p-value map"):
        operation(image)


@pytest.mark.parametrize("window", ["cross", 3])
def test_in_plane_window_equals_scipy(window):
    values = generate_uniform_map((3, 6, 7))
    footprint = ndimage.generate_binary_structure(2, 1 if window == "cross" else 2)[None]
    expected = ndimage.generic_filter(
        values.astype(float),
        lambda neighbors: stats.combine_pvalues(neighbors[~np.isnan(neighbors)]).pvalue,
        footprint=footprint,
        mode="constant",
        cval=np.nan,
    )
    result = fuse(values, window=window, in_plane=True, paper=True)
    np.testing.assert_allclose(result.map, expected, rtol=2e-4)
    assert (result.provenance.windows, result.provenance.in_plane_windows) == ((), (window,))


@pytest.mark.parametrize("seed", [200, 202])
def test_edge_of_zero_background_does_not_bias_the_darkest_intensities(seed):
    before, after, _ = generate_arrays("60% zero background", seed, side=512)
    assert threshold(fuse(subtract(before, after))).flagged_pixels == 0
