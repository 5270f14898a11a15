"""detect on synthetic pairs with ground truth."""

import numpy as np
import pytest
from scipy import ndimage

from brightcli import detect, subtract, threshold
from tests.support.changes import create_square_mask, generate_arrays
from tests.support.metrics import compute_kappa
from tests.support.pairs import CONDITIONS, apply_jpeg_compression, generate_noise_field, make_pair


@pytest.mark.parametrize("condition", ["noise 8", "gamma", "speckle", "JPEG", "color", "non-monotonic"])
@pytest.mark.parametrize("sigmas", [3, 10])
def test_mask_matches_changed_patches(condition, sigmas):
    before, after, truth = generate_arrays(condition, seed=3, changed_fraction=0.1, sigmas=sigmas)
    result = detect(before, after, channel_axis=0 if condition == "color" else None)
    assert compute_kappa(truth.ravel(), result.mask.ravel()) > 0.9


def test_mask_matches_changed_boxes_in_volume():
    before, after, truth = generate_arrays("3-D", seed=3, changed_fraction=0.1, sigmas=10)
    result = detect(before, after).mask
    assert result[truth].mean() > 0.99
    assert not result[~ndimage.binary_dilation(truth, iterations=2)].any()


@pytest.mark.parametrize("sigmas", [11, 30])
def test_thin_line_and_small_region_are_flagged_beside_large_change(sigmas):
    truth = np.zeros((256, 256), bool)
    truth[20:100, 20:120] = truth[150:220, 200] = truth[200:203, 50:53] = True
    result = detect(*generate_arrays("noise 2", seed=3, truth=truth, sigmas=sigmas)[:2])
    assert np.count_nonzero(result.mask[110:] != truth[110:]) <= 3


@pytest.mark.parametrize("changed", ["before", "after"])
def test_mean_change_is_signed_and_in_units_of_after(changed):
    before, after, _ = generate_arrays("float", seed=3)
    {"before": before, "after": after}[changed][100:130, 100:130] += 0.2
    result = detect(before, after * 1000)
    expected = 200 if changed == "after" else -0.8 * 200
    assert result.regions[0].mean_change == pytest.approx(expected, rel=0.1)
    assert (result.brighter_volume > 0, result.darker_volume > 0) == (expected > 0, expected < 0)


@pytest.mark.parametrize("sigmas", [1.2, 1.5, 2])
def test_change_below_single_pixel_significance_has_volume(sigmas):
    before, after, truth = generate_arrays("noise 8", seed=3, changed_fraction=0.1, sigmas=sigmas)
    result = detect(before, after)
    assert result.changed_pixels == pytest.approx(truth.sum(), rel=0.15)
    assert result.changed_pixels_interval[0] <= truth.sum() <= result.changed_pixels_interval[1]


@pytest.mark.parametrize("order", [1, -1])
def test_mean_change_in_drawing_is_exact(order):
    drawing = np.uint8(np.indices((128, 128))[0] < 40) * 200
    marked = drawing.copy()
    marked[80:90, 80:90] = 90
    assert detect(*(drawing, marked)[::order]).regions[0].mean_change == pytest.approx(90 * order, rel=0.01)


def test_mask_limits_compared_pixels():
    before, after, truth = generate_arrays("noise 2", seed=3, changed_fraction=0.1)
    upper = np.indices(truth.shape)[0] < 128
    result = detect(before, after, mask=upper)
    assert result.valid_pixels == upper.sum()
    assert compute_kappa((truth & upper).ravel(), result.mask.ravel()) > 0.97


def test_alignment_removes_shift():
    before, after, truth = generate_arrays("float", seed=3, changed_fraction=0.02, sigmas=12)
    result = detect(before, ndimage.shift(after, (3, -5), mode="nearest"), align=True)
    assert compute_kappa(truth.ravel(), result.mask.ravel()) > 0.9


def test_overexposure_of_text_is_not_flagged():
    rng = np.random.default_rng(0)
    ink = ndimage.gaussian_filter(rng.random((256, 256)), 1) > 0.56
    page = np.linspace(90, 230, 256) * (1 - 0.7 * ink)
    pair = np.round(rng.normal([page, 1.5 * page - 20], 2))
    assert detect(*np.uint8(pair.clip(0, 255))).flagged_pixels == 0


def test_jpeg_ringing_on_constant_background_is_not_flagged():
    page = np.full((400, 400), 255, np.uint8)
    page[np.abs(np.hypot(*np.indices(page.shape) - 200) - 120) < 15] = 0
    marked = page.copy()
    marked[197:205, 195:203] = 0
    pair = apply_jpeg_compression(page, 95), apply_jpeg_compression(marked, 90)
    result = detect(*pair, min_width=3)
    assert result.region_count == 1
    assert result.mask[197:205, 195:203].mean() > 0.9
    assert detect(*pair).flagged_pixels < 400


def test_jpeg_compression_of_smooth_scene_is_not_flagged():
    rng = np.random.default_rng(0)

    def generate_jpeg(quality):
        scene = 50 + 6 * np.sin(np.indices((256, 256)).sum(axis=0) / 70)
        return apply_jpeg_compression(np.uint8(rng.normal(scene, 2).round()), quality)

    assert detect(generate_jpeg(85), generate_jpeg(70)).flagged_pixels == 0


def test_weak_change_is_flagged_beside_strong_change():
    weak, strong = create_square_mask(256, 140, 20), create_square_mask(256, 40, 70)
    before, after, _ = generate_arrays("float", truth=weak, sigmas=4)
    result = detect(before, after + 2 * strong)
    assert result.mask[weak].mean() > 0.9
    assert result.mask[strong].all()
    assert result.region_count == 2


def test_vignette_is_not_flagged_and_hides_no_change():
    truth = create_square_mask(256, 20, 16)
    before, after, _ = generate_arrays("float", truth=truth)
    vignette = 1 - 0.2 * np.square(np.indices(truth.shape) / 128 - 1).sum(axis=0)
    assert compute_kappa(truth.ravel(), detect(before, after * vignette).mask.ravel()) > 0.9


@pytest.mark.parametrize("qualities", [(95, 95), (90, 60)])
def test_only_change_is_flagged_in_color_jpeg_pair(qualities):
    truth = create_square_mask(192, 61, 20)
    *images, _ = generate_arrays("color", side=192, truth=truth, sigmas=12)
    pair = map(apply_jpeg_compression, np.moveaxis(images, 1, -1), qualities, strict=True)
    mask = detect(*pair, channel_axis=-1).mask
    assert mask[truth].mean() > 0.95
    assert not mask[~ndimage.binary_dilation(truth, iterations=4)].any()


@pytest.mark.parametrize("is_recolored", [False, True])
def test_rare_color_is_flagged_only_if_it_changes(is_recolored):
    rng = np.random.default_rng(0)
    square = create_square_mask(192, 60, 10)
    scenes = np.tile(120 + 25 * generate_noise_field(rng, (192, 192), 4)[..., None], (2, 1, 1, 3))
    scenes[0, square] = 30, 60, 200
    scenes[1, square] = (200, 60, 30) if is_recolored else (30, 60, 200)
    scenes[1] *= 0.9, 0.8, 1.1
    result = detect(*np.uint8(rng.normal(scenes, 2).round().clip(0, 255)), channel_axis=-1)
    assert np.count_nonzero(result.mask != (square & is_recolored)) <= 10 * is_recolored


@pytest.mark.parametrize("fill_value", [0, -9999, -3.4e38])
def test_undeclared_fill_value_in_both_images_hides_no_change(fill_value):
    truth = create_square_mask(192, 120, 20)
    before, after, _ = generate_arrays("float", side=192, truth=truth)
    before[:, :30] = after[:, :30] = fill_value
    assert compute_kappa(truth.ravel(), detect(before, after).mask.ravel()) > 0.9


@pytest.mark.parametrize("image_index", [0, 1])
@pytest.mark.parametrize("outlier", [1e3, -1e30])
def test_outlier_is_flagged_and_hides_no_change(image_index, outlier):
    truth = create_square_mask(192, 120, 20)
    *pair, _ = generate_arrays("float", side=192, truth=truth)
    pair[image_index][40, 40] = outlier
    mask = detect(*pair).mask
    assert mask[40, 40]
    assert compute_kappa(truth.ravel(), mask.ravel()) > 0.9


@pytest.mark.parametrize("spacing", [None, (5, 1, 1)])
def test_change_in_one_plane_is_flagged_only_in_that_plane(spacing):
    truth = np.zeros((32, 45, 45), bool)
    truth[12, 15:27, 15:27] = True
    before, after, _ = generate_arrays("3-D", truth=truth)
    mask = detect(before, after, spacing=spacing).mask
    assert compute_kappa(truth.ravel(), mask.ravel()) > 0.9


def test_anisotropic_volume_gives_same_mask_in_any_axis_order():
    before, after, truth = generate_arrays("3-D", changed_fraction=0.03, sigmas=5)
    result = detect(before, after, spacing=(4, 1, 1), unit="mm")
    transposed = detect(before.T, after.T, spacing=(1, 1, 4), unit="mm")
    assert result.flagged_volume == pytest.approx(4 * truth.sum(), rel=0.15)
    assert compute_kappa(result.mask.ravel(), transposed.mask.T.ravel()) > 0.97


@pytest.mark.parametrize("sign", [1, -1])
def test_difference_and_total_change_are_in_units_of_after(sign):
    truth = create_square_mask(128, 50, 12)
    before, after, _ = generate_arrays("float", side=128)
    result = detect(before, 1000 * after + sign * 200 * truth, difference=True)
    assert result.difference[truth].mean() == pytest.approx(sign * 200, rel=0.05)
    assert result.difference[~truth].mean() == pytest.approx(0, abs=1)
    assert result.difference[~truth].std() == pytest.approx(2000 / 255 * np.hypot(1, 0.8), rel=0.15)
    assert result.regions[0].total_change == pytest.approx(sign * 200 * truth.sum(), rel=0.05)
    assert result.regions[0].total_change == pytest.approx(result.difference[result.labels == 1].sum(), 1e-3)


def test_min_change_excludes_smaller_differences():
    before, after, _ = generate_arrays("float", side=128)
    weak, strong = create_square_mask(128, 20, 12), create_square_mask(128, 80, 12)
    after = after + 0.1 * weak + 0.4 * strong
    assert detect(before, after).region_count == 2
    result = detect(before, after, min_change=0.2)
    assert compute_kappa(strong.ravel(), result.mask.ravel()) > 0.95
    assert result.detection_limit == pytest.approx(0.2)


@pytest.mark.parametrize("condition", ["noise 2", "noise 8", "noise blurred 1.5", "color"])
@pytest.mark.parametrize(("factor", "is_detectable"), [(1.5, True), (0.5, False)])
def test_detection_limit_separates_flagged_from_unflagged_patches(condition, factor, is_detectable):
    before, after, _ = generate_arrays(condition, side=160)
    channel_axis = 0 if condition == "color" else None
    limit = detect(before, after, channel_axis=channel_axis).detection_limit
    patch = create_square_mask(160, 70, 5)
    result = detect(before, after + factor * limit * patch, channel_axis=channel_axis)
    assert result.mask[patch].any() == is_detectable


@pytest.mark.parametrize(("name", "sigmas"), [("noise 0.5", 3), ("noise 0.5", 8), ("Poisson stars", 8)])
@pytest.mark.parametrize("order", [1, -1])
def test_change_of_a_quarter_is_not_absorbed_by_the_model(name, sigmas, order):
    before, after, truth = (each.squeeze() for each in make_pair(CONDITIONS[name], 201, 0.25, sigmas=sigmas))
    assert detect(*(before, after)[::order]).mask[truth].mean() > 0.8


@pytest.mark.parametrize(("condition", "seed"), [("uniform materials", 200), ("60% zero background", 206)])
@pytest.mark.parametrize("order", [1, -1])
def test_weak_change_of_a_large_area_is_not_fitted_as_brightness(condition, seed, order):
    *pair, truth = generate_arrays(condition, seed, side=512, changed_fraction=0.25, sigmas=3)
    result = detect(*pair[::order])
    assert result.mask[truth].mean() > 0.8
    assert result.mask[~truth].mean() < 0.01
    assert threshold(subtract(*pair[::order])).changed_pixels == pytest.approx(truth.sum(), rel=0.15)


@pytest.mark.parametrize("seed", [202, 207])
def test_strong_change_of_a_large_area_does_not_inflate_the_gain(seed):
    before, after, truth = generate_arrays("speckle", seed, side=512, changed_fraction=0.25)
    assert compute_kappa(truth.ravel(), detect(before, after).mask.ravel()) > 0.97


@pytest.mark.parametrize("seed", range(4))
def test_unchanged_object_of_a_rare_color_is_not_flagged(seed):
    """The object lies outside the training mask, so the model has seen only gray."""
    rng = np.random.default_rng(seed)
    scene = np.stack([110 + 30 * generate_noise_field(rng, (200, 200), 4)] * 3, axis=-1)
    scene[20:36, 20:36] = rng.permutation([40, 45, 200])
    before, after = (np.uint8((scene + rng.normal(0, 2, scene.shape)).clip(0, 255)) for _ in range(2))
    training_mask = ~create_square_mask(200, 0, 60)
    assert detect(before, after, channel_axis=-1, bootstrap=training_mask).flagged_pixels == 0


def test_nonmonotonic_mapping_without_noise_flags_at_most_the_rarest_intensities():
    before = generate_arrays("float")[0]
    assert detect(before, np.sin(9 * before)).flagged_pixels < 1e-4 * before.size
