"""The filters against scipy.ndimage."""

import numpy as np
import pytest
from scipy import ndimage

from brightcli.engine.change.filters import (
    BlockFilters,
    FilterGeometry,
    dilate_box,
    erode_box,
    filter_gaussian,
    filter_gradient,
)

SHAPES = [(1, 1, 20, 23), (2, 7, 12, 9), (1, 9, 30, 2), (1, 12, 1, 3)]


def generate_values(shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sigmas", [(0, 1.2, 1.2), (0.8, 3, 1.5)])
def test_gaussian_equals_scipy(shape, sigmas):
    values = generate_values(shape)
    expected = ndimage.gaussian_filter(values, (0, *sigmas), truncate=2.45)
    np.testing.assert_allclose(filter_gaussian(values, sigmas), expected, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", range(3))
def test_gradient_equals_scipy(shape, axis):
    values = generate_values(shape)
    expected = ndimage.correlate1d(values, [-0.5, 0, 0.5], axis + 1, mode="nearest")
    np.testing.assert_allclose(filter_gradient(values, axis), expected, atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_boolean", [False, True])
def test_morphology_equals_scipy(shape, is_boolean):
    values = generate_values(shape) > 1.5 if is_boolean else generate_values(shape)
    complement = ~values if is_boolean else -values
    sides = (1, 3, 5, 3)
    np.testing.assert_array_equal(dilate_box(values, (1, 2, 1)), ndimage.maximum_filter(values, sides))
    np.testing.assert_array_equal(erode_box(complement, (1, 2, 1)), ndimage.minimum_filter(complement, sides))


@pytest.mark.parametrize("scale", [2, 3, 6])
@pytest.mark.parametrize("shape", [(1, 96, 120), (1, 97, 121)])
def test_smoothing_on_the_reduced_grid_approximates_scipy(scale, shape):
    values = generate_values(shape)
    interior = np.s_[:, 3 * scale : -3 * scale, 3 * scale : -3 * scale]
    expected = ndimage.gaussian_filter(values, (0, scale, scale))[interior]
    smoothed = BlockFilters(FilterGeometry(shape), shape, None).smooth(values, scale)[interior]
    assert np.std(smoothed - expected) < 0.08 * np.std(expected)


def test_smoothing_excludes_invalid_pixels():
    shape = (1, 35, 40)
    valid = generate_values(shape) < 0.5
    values = np.where(valid, np.float32(3), np.float32(1e6))
    smoothed = BlockFilters(FilterGeometry(shape), shape, valid).smooth(values, 2)
    np.testing.assert_allclose(smoothed, 3, rtol=1e-5)


def test_anisotropic_gaussian_has_same_physical_sigma_along_each_axis():
    sigmas = FilterGeometry((50, 100, 100), (2, 1, 0.5)).get_sigmas(6)
    np.testing.assert_allclose(np.multiply(sigmas, (2, 1, 0.5)), sigmas[1], rtol=1e-4)
    assert np.prod(sigmas) * 2 * np.sqrt(np.pi) == pytest.approx(6**2, rel=1e-4)
