import numpy as np
import pytest
from scipy import linalg, ndimage, stats

from brightcli.engine.normalization.chi_square import compute_chi_square_p_values
from brightcli.engine.normalization.irmad import IrmadParameters
from brightcli.engine.normalization.iterative import IterativeParameters
from brightcli.engine.normalization.robust.norms import TukeyBiweight
from brightcli.engine.normalization.robust.parameters import RobustParameters
from tests.support.scenes import (
    fit_arrays,
    generate_changed_pair,
    generate_scene,
    generate_star_field,
    get_gains,
)

CHANGE_KINDS = ["cloud", "other scene", "brighter", "shadow", "uniform noise"]


@pytest.mark.parametrize("kind", CHANGE_KINDS)
@pytest.mark.parametrize("method", ["robust", "irmad"])
@pytest.mark.parametrize("bands", [1, 3])
def test_gain_is_recovered_with_20_percent_changed_and_a_nodata_border(kind, method, bands):
    reference, image, true_gains = generate_changed_pair(np.random.default_rng(0), 0.2, kind, bands, 192)
    valid = np.pad(np.ones((160, 160), bool), 16)
    fit = fit_arrays(reference, np.where(valid, image, -9999), valid=valid, method=method)
    assert get_gains(fit) == pytest.approx(true_gains, rel=0.01)
    assert fit.convergence.converged
    assert not fit.warnings


def test_least_squares_is_biased_by_changed_pixels():
    reference, image, true_gains = generate_changed_pair(np.random.default_rng(0), 0.2, "shadow")
    assert (get_gains(fit_arrays(reference, image)) < 0.8 * true_gains).all()


@pytest.mark.parametrize("kind", CHANGE_KINDS)
@pytest.mark.parametrize("size", [128, 640])
def test_robust_recovers_gain_with_35_percent_changed_in_either_image(kind, size):
    reference, image, true_gains = generate_changed_pair(np.random.default_rng(1), 0.35, kind, 1, size)
    fit = fit_arrays(reference, image, method="robust")
    assert get_gains(fit) == pytest.approx(true_gains, rel=0.01)
    assert fit.channels[0].excluded == pytest.approx(0.35 * size * size, rel=0.2)
    assert get_gains(fit_arrays(image, reference, method="robust")) == pytest.approx(1 / true_gains, rel=0.01)


@pytest.mark.parametrize(("background", "max_peak"), [(100, 3000), (100, 300), (2, 200)])
@pytest.mark.parametrize("gain", [0.3, 1, 2.5])
@pytest.mark.parametrize("weights", [None, np.ones((384, 384))], ids=["fluxes", "pixels"])
def test_robust_fits_stars_on_a_uniform_background(background, max_peak, gain, weights):
    rng = np.random.default_rng(2)
    flux = generate_star_field(rng, background=background, max_peak=max_peak)
    reference, image = rng.poisson(flux).astype("u2"), rng.poisson(flux / gain).astype("u2")
    image[100:102] += 4000  # A satellite trail.
    fit = fit_arrays(reference, image, method="robust", weights=weights)
    assert get_gains(fit) == pytest.approx(gain, rel=0.05)


@pytest.mark.parametrize("method", ["robust", "irmad"])
def test_8_bit_quantization_does_not_bias_the_gain_toward_one(method):
    truth = generate_scene(np.random.default_rng(3)) / 8
    reference, image = np.rint(truth).astype("u1"), np.rint(truth / 1.02).astype("u1")
    assert get_gains(fit_arrays(reference, image, method=method)) == pytest.approx(1.02, rel=0.003)


@pytest.mark.parametrize(("bands", "copy_count"), [(1, 1), (1, 3), (13, 1)])
def test_irmad_supports_single_duplicate_and_many_channels(bands, copy_count):
    reference, image, true_gains = generate_changed_pair(np.random.default_rng(4), 0.2, "cloud", bands, 160)
    fit = fit_arrays(reference.repeat(copy_count, axis=0), image.repeat(copy_count, axis=0), method="irmad")
    assert get_gains(fit) == pytest.approx(true_gains.repeat(copy_count), rel=0.01)
    assert len(fit.convergence.correlations) == bands
    assert 1 < fit.convergence.iterations <= 50
    assert 100 <= fit.convergence.trusted_pixels == fit.channels[0].pixels < 0.8 * 160 * 160


def test_irmad_first_iteration_gives_canonical_correlations_and_a_convergence_warning():
    parameters = IterativeParameters(irmad=IrmadParameters(max_iteration_count=1))
    reference, image, _ = generate_changed_pair(np.random.default_rng(5), 0.2, "other scene", 3, 100)
    fit = fit_arrays(reference, image, method="irmad", iterative_parameters=parameters)
    centered = [
        (bands - bands.mean(axis=(1, 2), keepdims=True)).reshape(3, -1).T for bands in (reference, image)
    ]
    assert fit.convergence.correlations == pytest.approx(np.cos(linalg.subspace_angles(*centered))[::-1])
    assert "did not converge in 1 iterations; try `method='robust'`" in str(fit.warnings[-1])


def test_robust_warns_at_the_iteration_limit():
    parameters = IterativeParameters(robust=RobustParameters(max_iteration_count=1))
    reference, image, _ = generate_changed_pair(np.random.default_rng(5), 0.2, "cloud", 1, 100)
    fit = fit_arrays(reference, image, method="robust", iterative_parameters=parameters)
    assert "did not converge in 1 iterations; try `method='irmad'`" in str(fit.warnings[-1])


def test_biweight_consistency_factor_matches_numerical_integration():
    norm = TukeyBiweight()
    residuals = np.linspace(-8, 8, 4001)
    weights = norm.compute_weights(residuals**2, np.ones_like(residuals)) * stats.norm.pdf(residuals)
    assert np.average(residuals**2, weights=weights) == pytest.approx(norm.consistency_factor, abs=0.005)


@pytest.mark.parametrize("degrees", [1, 2, 3, 6, 13, 200])
def test_chi_square_p_values_match_scipy(degrees):
    values = np.append(np.linspace(0, 3 * degrees + 30, 999), 1e30)
    assert compute_chi_square_p_values(values, degrees) == pytest.approx(
        stats.chi2.sf(values, degrees), abs=2e-5
    )


@pytest.mark.parametrize("seed", range(4))
def test_robust_fits_sparse_stars_when_background_noise_differs(seed):
    rng = np.random.default_rng(seed)
    flux = np.full((700, 700), 400.0)
    flux[:160, :160] = generate_star_field(rng, 160, background=400, max_peak=9000)
    reference, image = flux + rng.normal(0, 20, flux.shape), flux + rng.normal(0, 8, flux.shape)
    reference[300:303, 300:303], image[300:303, 300:303] = (
        50_000,
        56_000,
    )  # A bright star, with different seeing.
    assert get_gains(fit_arrays(reference, image, method="robust")) == pytest.approx(1, rel=0.02)


def generate_point_sources(rng, size, count):
    points = np.zeros((size, size))
    points[tuple(rng.integers(12, size - 12, (2, count)))] = 10 ** rng.uniform(3.3, 5.3, count)
    return points


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("size", "star_count"), [(256, 6), (512, 300), (1500, 12)])
@pytest.mark.parametrize("image_sigma", [1.1, 1.6, 2.4])
def test_robust_gain_of_stars_is_independent_of_seeing_and_density(seed, size, star_count, image_sigma):
    rng = np.random.default_rng(seed)
    points = generate_point_sources(rng, size, star_count)
    reference = rng.normal(ndimage.gaussian_filter(points, 1.6) + 500, 10)
    image = rng.normal(0.8 * ndimage.gaussian_filter(points, image_sigma) + 700, 10)
    image[7, 9] = 60_000  # A hot pixel.
    (fit,) = fit_arrays(reference, image, method="robust").channels
    assert fit.a == pytest.approx(1.25, rel=0.03)
    assert fit.a * 700 + fit.b == pytest.approx(500, abs=1)


@pytest.mark.parametrize("bayer_pattern", [None, "RGGB"])
def test_robust_ignores_saturated_and_variable_stars_and_a_sky_gradient(bayer_pattern):
    rng = np.random.default_rng(0)
    points = generate_point_sources(rng, 512, 40)
    varied_points = np.where(np.arange(512) < 100, 1.5, 1) * points
    reference = rng.normal(ndimage.gaussian_filter(points, 1.6) + 500, 5).clip(0, 4095)
    image = rng.normal(0.8 * ndimage.gaussian_filter(varied_points, 2.2) + np.linspace(300, 330, 512), 5)
    fit = fit_arrays(reference, image, method="robust", bayer_pattern=bayer_pattern)
    assert get_gains(fit) == pytest.approx(1.25, rel=0.025)
