"""subtract against a brute-force count, and on pairs for which the published method fails."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from brightcli import BrightcliError, detect, subtract, threshold
from tests.support.changes import create_square_mask, generate_arrays
from tests.support.pairs import CONDITIONS, make_pair


def render_page():
    """A blue bar, and rows of black text on white."""
    image = np.full((200, 200, 3), 255, np.uint8)
    image[:30] = 40, 60, 120
    image[40:90][np.random.default_rng(0).random((50, 200)) < 0.2] = 0
    return image


def count_p_values(before, after, tail, counted):
    result = np.zeros(before.shape)
    for index in np.ndindex(before.shape):
        column, value = after[counted & (before == before[index])], after[index]
        if tail == "both":
            is_selected = [np.sum(column == other) < np.sum(column == value) for other in column]
        else:
            is_selected = column >= value if tail == "brighter" else column <= value
        result[index] = np.sum(is_selected) / max(len(column), 1)
    return result


def test_paper_method_matches_known_values():
    before = np.uint8([[1, 1, 1, 1, 1, 1, 1, 2]])
    after = np.uint8([[5, 5, 5, 5, 6, 6, 9, 3]])
    result = subtract(before, after, paper=True).map
    np.testing.assert_allclose(result, [[3 / 7] * 4 + [1 / 7] * 2 + [0, 0]], atol=1e-7)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from(["both", "brighter", "darker"]), st.booleans())
def test_paper_method_equals_brute_force_count(seed, tail, bootstrapped):
    rng = np.random.default_rng(seed)
    before = rng.integers(0, 5, (12, 15), np.uint8)
    after = (before * 40 + rng.binomial(6, 0.4, before.shape)).astype(np.uint8)
    counted = rng.random(before.shape) < (0.7 if bootstrapped else 1)
    result = subtract(before, after, paper=True, tail=tail, bootstrap=counted if bootstrapped else "auto")
    np.testing.assert_allclose(result.map, count_p_values(before, after, tail, counted), atol=1e-7)


def test_paper_method_uses_equal_bins_for_other_dtypes():
    before, after = np.random.default_rng(0).normal(size=(2, 14, 14))
    binned = [np.digitize(image, np.histogram_bin_edges(image, 4)[1:-1]) for image in (before, after)]
    expected = count_p_values(*binned, "both", True)
    np.testing.assert_allclose(subtract(before, after, paper=True, bins=4).map, expected, atol=1e-7)


@pytest.mark.parametrize("operation", [lambda *pair, **axis: threshold(subtract(*pair, **axis)), detect])
class TestWithoutNoise:
    @pytest.mark.parametrize(
        "mapping",
        [
            lambda image: image,
            lambda image: 255 - image,
            lambda image: np.uint8(255 * (image / 255) ** 0.5),
            lambda image: np.uint8(np.minimum(1.7 * image, 255)),
            lambda image: np.uint16(image) * 257,
        ],
    )
    def test_intensity_mapping_is_not_flagged(self, operation, mapping):
        before = generate_arrays()[0]
        result = operation(before, mapping(before))
        assert (result.flagged_pixels, result.changed_pixels) == (0, 0)

    def test_rare_level_merged_by_rounding_is_not_flagged(self, operation):
        before = np.uint8(np.indices((256, 256))[1] // 2 * 2)
        before[100, 100:102] += 1
        assert operation(before, before // 2).flagged_pixels == 0

    def test_gamma_of_floats_is_not_flagged(self, operation):
        before = generate_arrays("float")[0]
        assert operation(before, before**2.2 + 1).flagged_pixels == 0

    @pytest.mark.parametrize("order", [1, -1])
    @pytest.mark.parametrize("level", [5, 128, 250])
    @pytest.mark.parametrize("start", [10, 100])
    def test_square_on_rendered_page_is_flagged_exactly(self, operation, order, level, start):
        before, truth = render_page(), create_square_mask(200, start, 8)
        after = np.where(truth[..., None], np.uint8(level), before)
        np.testing.assert_array_equal(operation(*(before, after)[::order], channel_axis=-1).mask, truth)

    @pytest.mark.parametrize("order", [1, -1])
    @pytest.mark.parametrize("mapping", [lambda x: 255 - x, lambda x: 0.5 * x + 20])
    def test_intensity_mapping_of_rendered_page_is_not_flagged(self, operation, order, mapping):
        assert (
            operation(*(render_page(), mapping(render_page()))[::order], channel_axis=-1).flagged_pixels == 0
        )

    @pytest.mark.parametrize("order", [1, -1])
    def test_clipped_copy_is_not_flagged(self, operation, order):
        image = generate_arrays()[0]
        assert operation(*(image, np.minimum(image, 140))[::order]).flagged_pixels == 0

    @pytest.mark.parametrize("levels", [2, 6])
    @pytest.mark.parametrize("order", [1, -1])
    def test_inverted_square_in_drawing_is_flagged_exactly(self, operation, levels, order):
        cells = np.random.default_rng(1).integers(levels, size=(16, 16)) * (255 // (levels - 1))
        before, truth = np.uint8(np.kron(cells, np.ones((16, 16)))), create_square_mask(256, 100, 8)
        after = np.where(truth, 255 - before, before)
        np.testing.assert_array_equal(operation(*(before, after)[::order]).mask, truth)


@pytest.mark.parametrize(("tail", "count"), [("both", 128), ("brighter", 64), ("darker", 64)])
def test_edits_of_large_copy_are_counted_exactly(tail, count):
    before = np.random.default_rng(0).integers(1000, 2000, (1500, 1500), np.uint16)
    after = (
        before
        + create_square_mask(1500, 700, 8) * np.uint16(1)
        - create_square_mask(1500, 900, 8) * np.uint16(300)
    )
    result = detect(before, after, tail=tail)
    assert (result.flagged_pixels, result.changed_pixels) == (count, count)
    assert {round(region.mean_change, 4) for region in result.regions} <= {1, -300}


def test_second_mode_has_high_p_values_and_antimode_has_low_ones():
    rng = np.random.default_rng(0)
    before, after, _ = generate_arrays("float", side=384)
    truth = create_square_mask(384, 200, 12)
    second = rng.random(after.shape) < 0.35
    result = subtract(before, after + np.where(truth, 0.15, 0.3 * second)).map
    assert np.median(result[truth]) < 0.001
    assert np.median(result[second]) > 0.1


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("seed", range(3))
def test_object_outside_intensity_range_is_flagged_in_either_image(order, seed):
    before, after, _ = generate_arrays("16-bit, hot pixels", seed)
    truth = create_square_mask(256, 60, 40)
    before = before + np.uint16(20000) * truth
    assert threshold(subtract(*(before, after)[::order])).mask[truth].mean() > 0.99


def test_change_on_uniform_background_is_not_fitted_as_nonmonotonic_mapping():
    before, after, truth = generate_arrays("Poisson stars", seed=10, side=512, changed_fraction=0.02)
    assert threshold(subtract(before, after)).changed_pixels == pytest.approx(truth.sum(), rel=0.05)


@pytest.mark.parametrize(("tail", "sigmas"), [("brighter", 8), ("darker", -8)])
def test_one_sided_test_detects_only_its_sign(tail, sigmas):
    for sign in (1, -1):
        before, after, truth = generate_arrays(changed_fraction=0.05, sigmas=sign * sigmas)
        result = np.median(subtract(before, after, tail=tail).map[truth])
        assert result < 1e-4 if sign > 0 else result > 0.99


def test_clipping_in_one_channel_causes_no_false_positives():
    rng = np.random.default_rng(0)
    before, _, _ = make_pair(CONDITIONS["color"], 0, side=384)
    before = before[:, 0].astype(float)
    before[:, 100:130, 100:130] += np.array([-40, -20, 35])[:, None, None]
    noisy = [image + rng.normal(0, 2, image.shape) for image in (before, 2.6 * before - 110)]
    assert detect(*np.uint8(np.round(noisy).clip(0, 255)), channel_axis=0).flagged_pixels == 0


def test_color_map_is_uniform():
    before, after, _ = generate_arrays("color")
    counts, _ = np.histogram(subtract(before, after, channel_axis=0).map, 50, (0, 1))
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.1)


def test_identical_channels_equal_single_channel():
    pair = generate_arrays(changed_fraction=0.05)[:2]
    color = subtract(*(np.dstack([image] * 3) for image in pair), channel_axis=-1)
    np.testing.assert_array_equal(color.map, subtract(*pair).map)


def test_invalid_pixels_affect_no_statistic():
    before, after, _ = generate_arrays("float")
    invalid = create_square_mask(256, 0, 150)
    masked = subtract(before, np.where(invalid, np.float32(1e9), after), mask=~invalid).map
    np.testing.assert_array_equal(masked, subtract(np.where(invalid, np.nan, before), after).map)
    np.testing.assert_array_equal(np.isnan(masked), invalid)


def test_training_mask_allows_change_in_most_of_image():
    truth = create_square_mask(256, 0, 215)
    before, after, _ = generate_arrays(truth=truth)
    result = subtract(before, after, bootstrap=~truth)
    assert result.excluded_fraction == pytest.approx(truth.mean())
    assert threshold(result).changed_pixels == pytest.approx(truth.sum(), rel=0.02)


@pytest.mark.parametrize("operation", [subtract, detect])
@pytest.mark.parametrize(
    "shape", [(1, 2), (2, 2), (1, 500), (300, 1), (5, 7), (32, 32), (2, 3, 5), (9, 1, 9)]
)
def test_tiny_image_has_valid_p_value_at_every_pixel(operation, shape):
    result = operation(*np.random.default_rng(0).normal(size=(2, *shape))).map
    assert result.shape == shape
    assert ((result > 0) & (result <= 1)).all()


def test_change_in_tiny_image_has_low_p_values():
    before, after, truth = generate_arrays(side=32, truth=create_square_mask(32, 10, 4), sigmas=12)
    assert (subtract(before, after).map[truth] < 0.01).all()


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_volume_is_invariant_to_gain_and_offset(unit):
    before, after, truth = generate_arrays("float", changed_fraction=0.05)
    result = threshold(subtract((before.astype(float) + 1e6) * unit, after / unit))
    assert result.changed_pixels == pytest.approx(truth.sum(), rel=0.02)


def test_smooth_option_equals_smoothed_inputs():
    before, after, truth = generate_arrays("float", changed_fraction=0.05, sigmas=2)
    blurred = [ndimage.gaussian_filter(image, 2) for image in (before, after)]
    result, expected = threshold(subtract(before, after, smooth=2)), threshold(subtract(*blurred))
    assert result.mask[truth].mean() > 0.95
    assert result.flagged_pixels == pytest.approx(expected.flagged_pixels, rel=0.1)


@pytest.mark.parametrize("operation", [subtract, detect])
def test_constant_image_and_empty_mask_raise_errors(operation):
    before, after, _ = generate_arrays(side=64)
    with pytest.raises(BrightcliError, match=r"after.*constant"):
        operation(before, np.full_like(after, 7))
    with pytest.raises(BrightcliError, match="no pixel is valid"):
        operation(before, after, mask=np.zeros_like(before))


def test_min_change_sets_p_values_of_smaller_differences_to_one():
    before, after, _ = generate_arrays("float", side=128)
    weak, strong = create_square_mask(128, 20, 12), create_square_mask(128, 80, 12)
    result = subtract(before, after + 0.1 * weak + 0.4 * strong, min_change=0.25)
    np.testing.assert_array_equal(result.map < 1, strong)
    assert result.map[strong].max() < 1e-4
