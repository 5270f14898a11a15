import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from brightcli.blocks import Runtime, use_runtime
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.errors import (
    BrightcliError,
    DegenerateImageError,
    ParameterError,
    PoorFitWarning,
    ShapeMismatchError,
    format_command_line_term,
)
from tests.support.scenes import fit_arrays, generate_scene, get_gains, transform_array

METHODS = ["ols", "robust", "orthogonal", "irmad", "moments", "contrast"]


def compute_expected_line(reference, image, weights=None):
    """Return the least-squares gain and offset, computed in extended precision, for comparison with `==`."""
    y, x = (np.asarray(values, np.longdouble).ravel() for values in (reference, image))
    w = np.ones_like(x) if weights is None else np.asarray(weights, np.longdouble).ravel()
    mean_x, mean_y = (w * x).sum() / w.sum(), (w * y).sum() / w.sum()
    a = (w * (x - mean_x) * (y - mean_y)).sum() / (w * (x - mean_x) ** 2).sum()
    return pytest.approx((float(a), float(mean_y - a * mean_x)), rel=1e-9)


def get_line(fit):
    return fit.channels[0].a, fit.channels[0].b


def generate_noisy_pair(size=128, seed=0):
    rng = np.random.default_rng(seed)
    truth = generate_scene(rng, size)[0]
    return truth + rng.normal(0, 3, truth.shape), (truth + 200) / 2 + rng.normal(0, 1.5, truth.shape)


def test_statistics_match_a_manual_calculation():
    (fit,) = fit_arrays(np.array([[1.0, 3, 2, 6]]), np.array([[0.0, 1, 2, 3]])).channels
    assert (fit.a, fit.b, fit.r2) == pytest.approx((1.4, 0.9, 0.7))
    assert (fit.rmse_before, fit.rmse_after) == pytest.approx((3.5**0.5, 1.05**0.5))
    assert (fit.pixels, fit.excluded) == (4, 0)


@pytest.mark.parametrize("paper", [True, False])
@pytest.mark.parametrize(("dtype", "base"), [("u2", 0), ("i2", -900), ("f4", 0), ("f8", 1e9), ("i4", 1e9)])
def test_least_squares_matches_the_formula_across_blocks(paper, dtype, base):
    reference, image = ((values + base).astype(dtype) for values in generate_noisy_pair(700))
    fit = fit_arrays(reference, image, paper=paper)
    assert get_line(fit) == compute_expected_line(reference, image)
    assert (fit.channels[0].pixels, fit.warnings) == (700 * 700, ())


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.sampled_from([None, "file", "reference"]))
def test_validity_mask_range_and_weights_are_equivalent_to_weights(seed, has_invalid_pixels, has_range, kind):
    rng = np.random.default_rng(seed)
    reference, image = generate_noisy_pair(40, seed)
    mask = rng.random(image.shape) > 0.2
    weight_image = rng.integers(0, 5, image.shape)
    weights = {None: 1, "file": weight_image, "reference": reference}[kind] * mask
    observed = image.copy()
    if has_invalid_pixels:
        observed[::3, ::2], weights[::3, ::2] = np.nan, 0
    options = {"ignore_below": 900, "ignore_above": 1200} if has_range else {}
    if has_range:
        weights = weights * (reference >= 900) * (reference <= 1200)
    weights_argument = weight_image if kind == "file" else None
    fit = fit_arrays(
        reference,
        observed,
        mask=mask,
        weights=weights_argument,
        weight_by_reference=kind == "reference",
        **options,
    )
    assert get_line(fit) == compute_expected_line(reference, image, weights)
    assert fit.channels[0].pixels == np.count_nonzero(weights)
    assert fit.channels[0].pixels + fit.channels[0].excluded == np.count_nonzero(mask & ~np.isnan(observed))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("parameter", ["valid", "mask", "weights"])
def test_every_method_ignores_excluded_pixels(method, parameter):
    reference, image = generate_noisy_pair()
    is_included = np.zeros(image.shape, bool)
    is_included[:, :45] = True
    fit = fit_arrays(
        reference, np.where(is_included, image, 3 * image), method=method, **{parameter: is_included}
    )
    assert get_gains(fit) == pytest.approx(2, rel=0.005)


@pytest.mark.parametrize("method", METHODS)
def test_result_is_independent_of_thread_count(method):
    reference, image = generate_noisy_pair(800)
    with use_runtime(Runtime(thread_count=1)):
        serial = fit_arrays(reference, image.clip(0, 700), method=method)
    with use_runtime(Runtime(thread_count=3)):
        parallel = fit_arrays(reference, image.clip(0, 700), method=method)
    assert (parallel.channels, parallel.convergence) == (serial.channels, serial.convergence)


@pytest.mark.parametrize("size", [128, 900])
@pytest.mark.parametrize(("dtype", "saturation"), [("u1", 255), ("u2", 4095), ("f4", 1)])
@pytest.mark.parametrize("clipped_input", ["image", "reference"])
def test_gain_is_within_1_percent_with_25_percent_saturated(size, dtype, saturation, clipped_input):
    rng = np.random.default_rng(1)
    flux = np.exp(generate_scene(rng, size)[0] / 300)
    flux *= saturation / np.quantile(flux, 0.75)
    dim, bright = (
        (flux * gain + rng.normal(0, saturation / 500, flux.shape)).clip(0, saturation).astype(dtype)
        for gain in (1 / 3, 1)
    )
    reference, image, gain = (dim, bright, 1 / 3) if clipped_input == "image" else (bright, dim, 3)
    fit = fit_arrays(reference, image)
    assert get_gains(fit) == pytest.approx(gain, rel=0.01)
    assert fit.channels[0].excluded == pytest.approx(size * size / 4, rel=0.02)
    assert get_line(fit_arrays(reference, image, paper=True)) == compute_expected_line(reference, image)


def test_clipped_pixels_outside_the_pilot_sample_are_excluded_exactly():
    reference, image = generate_noisy_pair(1200)
    image[:4, :5] = 4095
    assert get_line(fit_arrays(reference, image)) == compute_expected_line(reference, image, image < 4095)


@pytest.mark.parametrize(
    "generate_image",
    [
        lambda rng, shape: rng.integers(0, 256, shape).astype("u1"),
        lambda rng, shape: rng.integers(0, 256, shape).astype("u2") * 257,
        lambda rng, shape: rng.integers(0, 65536, shape).astype("u2"),
        lambda rng, shape: (rng.integers(0, 256, shape) / 255) ** 2.2,
        lambda rng, shape: rng.poisson(2, shape).astype("u1"),
        lambda rng, shape: rng.exponential(50, shape).astype("u2"),
        lambda rng, shape: (rng.random(shape) < 0.1).astype("u1") * 255,
    ],
)
@pytest.mark.parametrize("size", [64, 1000])
def test_densely_populated_extreme_levels_are_not_clipping(generate_image, size):
    rng = np.random.default_rng(2)
    image = generate_image(rng, (size, size))
    reference = 2.0 * image + 5 + rng.normal(0, 1, image.shape)
    assert get_line(fit_arrays(reference, image)) == compute_expected_line(reference, image)


def test_clipped_pixels_are_included_if_the_remainder_is_constant():
    image = np.repeat([0, 128, 255], [500, 20, 504]).reshape(32, 32).astype("u1")
    assert get_line(fit_arrays(image * 0.5 + 3, image)) == pytest.approx((0.5, 3))


def test_orthogonal_is_unbiased_by_noise_in_both_images_in_any_units():
    rng = np.random.default_rng(3)
    truth = generate_scene(rng)[0]
    image_16_bit = np.rint(25 * (truth + rng.normal(0, 50, truth.shape))).clip(0).astype("u2")
    image_8_bit = np.rint((truth + rng.normal(0, 50, truth.shape)) / 8).clip(0, 255).astype("u1")
    assert get_gains(fit_arrays(image_16_bit, image_8_bit, method="orthogonal")) == pytest.approx(
        200, rel=0.01
    )
    assert get_gains(fit_arrays(image_8_bit, image_16_bit, method="orthogonal")) == pytest.approx(
        1 / 200, rel=0.01
    )
    assert get_gains(fit_arrays(image_16_bit, image_8_bit)) < 190


@pytest.mark.parametrize("method", ["moments", "contrast"])
def test_moving_content_is_fitted_without_pairing_pixels(method):
    reference, image = generate_noisy_pair()
    fit = fit_arrays(reference, np.roll(image, 7, axis=1), method=method)
    assert get_gains(fit) == pytest.approx(2, rel=0.001 if method == "moments" else 0.02)
    assert not fit.warnings


@pytest.mark.parametrize("method", ["ols", "robust", "orthogonal", "irmad"])
def test_weak_correlation_warns_with_a_remedy(method):
    reference, image = generate_noisy_pair()
    warning = fit_arrays(reference, np.roll(image, 6, axis=1), method=method).warnings[0]
    assert isinstance(warning, PoorFitWarning)
    assert warning.subject == "image.tif"
    assert "--method contrast" in warning.format(format_command_line_term)
    assert "`method='contrast'`" in str(warning)
    assert "--" not in str(warning)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_dark_frame_is_rejected_as_either_input(method, seed):
    scene, _ = generate_noisy_pair(64, seed)
    dark = np.random.default_rng(seed + 10).poisson(40, scene.shape)
    for pair in ((scene, dark), (dark, scene)):
        with pytest.raises(DegenerateImageError, match="no gain relates"):
            fit_arrays(*pair, method=method)
    assert get_line(fit_arrays(scene, dark, paper=True)) == compute_expected_line(scene, dark)


def test_unrelated_channel_among_others_keeps_its_contrast():
    reference, image = generate_noisy_pair()
    dark = np.random.default_rng(1).normal(40, 4, image.shape)
    fit = fit_arrays(np.stack([reference] * 2), np.stack([image, dark]))
    assert get_gains(fit) == pytest.approx([2, 1], rel=0.005)
    assert "unrelated in channel 1" in str(fit.warnings[0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pattern", ["RGGB", "GBRG"])
def test_bayer_mosaic_gets_one_line_for_each_color(method, pattern):
    reference, image = generate_noisy_pair(129)
    color_gains = {"R": 0.5, "G": 1, "B": 1.6}
    for index, color in enumerate(pattern):
        image[index // 2 :: 2, index % 2 :: 2] /= color_gains[color]
    fit = fit_arrays(reference, image, method=method, bayer_pattern=pattern)
    assert get_gains(fit) == pytest.approx([1, 2, 3.2], rel=0.005)
    assert np.std(transform_array(image, fit) - reference) < 4.5


def test_negative_gain_warns():
    reference, image = generate_noisy_pair()
    assert "inverts" in str(fit_arrays(reference, -image).warnings[0])


@pytest.mark.parametrize("method", METHODS)
def test_constant_channel_gets_unit_gain_and_a_warning(method):
    reference, image = (np.stack([values, np.zeros_like(values)]) for values in generate_noisy_pair())
    fit = fit_arrays(reference, image, method=method)
    assert get_gains(fit) == pytest.approx([2, 1], rel=0.005)
    assert "channel 1" in str(fit.warnings[0])


@pytest.mark.filterwarnings("error")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from(METHODS), st.integers(2, 30), st.sampled_from([2, 3, 256]))
def test_exact_line_is_recovered_in_small_coarsely_quantized_images(seed, method, size, levels):
    image = np.random.default_rng(seed).integers(0, levels, (2, size, 3)).astype("u1")
    image[:, 0, :2] = 0, 1
    fit = fit_arrays(3.0 * image + 7, image, method=method)
    assert [(channel.a, channel.b) for channel in fit.channels] == [pytest.approx((3, 7))] * 2


RAMP = np.arange(64.0).reshape(8, 8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("reference", "image", "options", "error_type", "message"),
    [
        (RAMP, np.full((8, 8), 0.1), {}, DegenerateImageError, "image.tif: the image is constant"),
        (
            np.full((8, 8), 0.1),
            RAMP,
            {"weights": RAMP},
            DegenerateImageError,
            "reference.tif: the image is constant",
        ),
        (RAMP, RAMP, {"mask": RAMP < 0}, DegenerateImageError, "no valid pixel"),
        (RAMP, RAMP * np.nan, {}, DegenerateImageError, "no valid pixel"),
        (RAMP, RAMP, {"ignore_below": 99}, DegenerateImageError, "no pixel has a positive weight"),
        (RAMP, RAMP, {"weights": RAMP - 1}, BrightcliError, "weights.tif: .* negative"),
        (RAMP - 1, RAMP, {"weight_by_reference": True}, BrightcliError, "reference.tif: .* negative"),
        (RAMP, np.stack([RAMP] * 3), {}, ShapeMismatchError, "3 channel"),
        (RAMP, RAMP, {"mask": RAMP[:4]}, ShapeMismatchError, "mask.tif: the shape is 4 x 8"),
    ],
)
def test_invalid_input_raises_a_specific_error(method, reference, image, options, error_type, message):
    with pytest.raises(error_type, match=message) as raised:
        fit_arrays(reference, image, method=method, **options)
    assert "--" not in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "best"},
        {"paper": True, "method": "robust"},
        {"ignore_below": 2, "ignore_above": 1},
        {"ignore_below": float("nan")},
        {"local": 1},
        {"local": float("nan")},
        {"local": 50, "paper": True},
        {"local": 50, "mode": "per-frame"},
        {"mode": "joint", "paper": True},
        {"mode": "joint", "method": "irmad"},
        {"mode": "joint", "weight_by_reference": True},
    ],
)
def test_invalid_settings_raise_parameter_error(options):
    with pytest.raises(ParameterError) as raised:
        NormalizeSettings(**options)
    assert "--" in raised.value.format(format_command_line_term)
    assert "--" not in str(raised.value)


def test_moments_includes_a_dark_background_but_excludes_fill_values():
    rng = np.random.default_rng(4)
    flux = np.where(rng.random((200, 200)) < 0.2, rng.exponential(40, (200, 200)), 0.1)
    reference, bleached = (100 + rng.poisson(frame).astype("u2") for frame in (flux, flux.T / 8))
    assert get_gains(fit_arrays(reference, bleached, method="moments")) == pytest.approx(
        reference.std() / bleached.std()
    )
    bleached[:20] = 0
    assert get_gains(fit_arrays(reference, bleached, method="moments")) == pytest.approx(
        reference[20:].std() / bleached[20:].std()
    )


@pytest.mark.parametrize("method", METHODS)
def test_few_weighted_pixels_in_a_large_image_suffice(method):
    reference, image = generate_noisy_pair(1000)
    weights = np.pad(np.ones((12, 12)), ((3, 985), (500, 488)))
    fit = fit_arrays(reference, image * weights, weights=weights, method=method)
    assert get_gains(fit) == pytest.approx(2, rel=0.02)


def test_repeated_extrema_of_a_tiled_image_are_not_clipping():
    reference, image = (np.tile(values, (4, 4)) for values in generate_noisy_pair(400))
    assert get_line(fit_arrays(reference, image)) == compute_expected_line(reference, image)


def test_borderline_clipping_is_consistent_across_channels():
    levels = np.arange(3000) % 30 + 1
    image = np.array([np.r_[np.zeros(zero_count), levels][:3000] for zero_count in (330, 220, 90)]).reshape(
        3, 50, 60
    )
    reference = image + np.random.default_rng(5).normal(0, 1, image.shape)
    assert [channel.excluded for channel in fit_arrays(reference, image).channels] == [330, 220, 0]
