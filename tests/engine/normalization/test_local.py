"""Gains and offsets that vary with position."""

import numpy as np
import pytest
from scipy import ndimage

from brightcli.blocks import ArraySource, Box, Runtime, collect_blocks, use_runtime
from brightcli.engine.normalization.cells import CellMeans
from brightcli.engine.normalization.clipping import NO_CLIPPING
from brightcli.engine.normalization.pair import fit_pair
from brightcli.engine.normalization.selection import PairSelector
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.engine.normalization.transform import transform_source
from brightcli.errors import DegenerateImageError
from tests.support.scenes import create_source, fit_arrays, generate_scene, transform_array


def apply_vignette(scene):
    y, x = np.indices(scene.shape[-2:]) / scene.shape[-1] - 0.5
    return scene * (0.9 - 0.6 * (x**2 + y**2)) + 150 * x + 90


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("amplitude", [300, -300, 100])
@pytest.mark.parametrize("changed_input", ["image", "reference"])
def test_vignette_is_removed_and_an_object_is_not_absorbed(seed, amplitude, changed_input):
    rng = np.random.default_rng(seed)
    scene, change = generate_scene(rng, 400)[0], np.zeros((400, 400))
    top, left = rng.integers(30, 350, 2)
    change[top : top + 20, left : left + 20] = amplitude
    expected = scene + change * (changed_input == "image")
    reference = rng.normal(scene + change * (changed_input == "reference"), 3)
    image = rng.normal(apply_vignette(expected), 3)
    fit = fit_arrays(reference, image, local=64)
    error = transform_array(image, fit) - expected
    assert compute_rms(error) < 5.5  # The noise alone gives 3.8.
    assert abs(error[change != 0].mean()) < 0.1 * abs(amplitude)
    assert fit.channels[0].r2 > 0.99


@pytest.mark.parametrize("reference_noise", [0, 3])
def test_object_on_a_uniform_region_keeps_its_contrast(reference_noise):
    rng = np.random.default_rng(0)
    scene = generate_scene(rng, 400)[0]
    scene[:, 200:] = 900
    image = rng.normal(scene / 2, 3) + np.linspace(0, 200, 400)[:, None]
    image[190:210, 300:320] += 100
    result = transform_array(image, fit_arrays(rng.normal(scene, reference_noise), image, local=64))
    assert result[190:210, 300:320].mean() - 900 == pytest.approx(200, rel=0.05)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 40), (37, 3), (300, 1100)])
@pytest.mark.parametrize("size", [3, 20, 1e6])
def test_exact_line_is_reproduced_for_any_shape_and_size(shape, size):
    image = np.stack([np.random.default_rng(1).normal(1e6, 50, shape), np.zeros(shape)])
    result = transform_array(image, fit_arrays(3 * image + 7, image, local=size))
    assert np.abs(result - (3 * image + 7)).max() < 1e-3


def test_excluded_pixels_do_not_affect_the_fit_and_are_transformed():
    scene = generate_scene(np.random.default_rng(2), 400)[0]
    mask = np.ones(scene.shape, bool)
    mask[100:150, 100:150] = False
    image = apply_vignette(scene)
    result = transform_array(image, fit_arrays(np.where(mask, scene, 1200), image, mask=mask, local=64))
    assert compute_rms((result - scene)[~mask]) < 10


def test_gradient_that_hides_the_global_correlation_is_fitted_but_noise_is_rejected():
    rng = np.random.default_rng(3)
    scene = generate_scene(rng, 300)[0]
    image = scene + np.linspace(0, 6000, 300)
    fit = fit_arrays(scene, image, local=50)
    assert compute_rms(transform_array(image, fit) - scene) < 10
    assert not fit.warnings
    with pytest.raises(DegenerateImageError, match="no gain relates"):
        fit_arrays(scene, rng.normal(40, 4, scene.shape), local=50)


def test_bias_field_of_a_volume_is_removed():
    scene = 1000 + 3000 * ndimage.gaussian_filter(np.random.default_rng(4).normal(size=(1, 48, 56, 64)), 2)
    z, y, _ = np.indices(scene.shape[1:]) / 50
    image = ArraySource(scene * (0.7 + 0.3 * z + 0.2 * y))
    fit = fit_pair(ArraySource(scene), image, NormalizeSettings(local=16))
    assert compute_rms(collect_blocks(transform_source(image, fit, "f8")).data - scene) < 5


def test_result_is_independent_of_blocks_and_threads():
    scene = generate_scene(np.random.default_rng(5), 900)[0]
    image = apply_vignette(scene)
    with use_runtime(Runtime(thread_count=1)):
        expected = transform_array(image, fit_arrays(scene, image, local=8))
    with use_runtime(Runtime(thread_count=3)):
        result = transform_source(create_source(image), fit_arrays(scene, image, local=8), "f8")
    assert np.array_equal(result.read(Box((0, 33, 471), (1, 702, 900))).data[0, 0], expected[33:702, 471:])
    assert compute_rms(expected - scene) < 1


def test_cell_means_match_weighted_averages():
    rng = np.random.default_rng(6)
    image, reference, weights = rng.integers(0, 9, (3, 12, 20))
    sources = map(create_source, (reference, image))
    selector = PairSelector(*sources, NormalizeSettings(), None, create_source(weights))
    means = collect_blocks(CellMeans(selector, [(NO_CLIPPING, NO_CLIPPING)], (1, 4, 5))).data[:, 0]
    expected = [(values * weights).reshape(3, 4, 4, 5).mean(axis=(1, 3)) for values in (image, reference, 1)]
    assert np.allclose(means, [expected[0] / expected[2], expected[1] / expected[2], expected[2]])
