import subprocess
import sys

import numpy as np
import pytest
import skimage.data
from scipy import ndimage
from scipy.spatial.transform import Rotation
from skimage.transform import ProjectiveTransform, warp

from brightcli.blocks import ArraySource, collect_blocks
from brightcli.engine.registration import register_images
from brightcli.engine.registration.parameters import RegistrationParameters
from brightcli.spatial.spacing import Spacing


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_source(array):
    return ArraySource(array.reshape((1,) * (4 - array.ndim) + array.shape))


def register_arrays(before, after, **options):
    return register_images(create_source(before), create_source(after), **options)


def generate_texture(rng, shape=(200, 240), sigma=2):
    field = ndimage.gaussian_filter(rng.normal(size=shape), sigma, mode="wrap")
    return 120 + 25 * field / field.std()


def generate_stars(rng, shape=(400, 400), count=70):
    points = np.zeros(shape)
    points[tuple(rng.integers(0, shape, (count, 2)).T)] = 10 ** rng.uniform(3, 5, count)
    return 100 + ndimage.gaussian_filter(points, 1.6)


def generate_wafer(rng, shape=(300, 300)):
    """Return a pattern with a period of 20 pixels, crossed by two lines."""
    wafer = np.tile(generate_texture(rng, (20, 20)), np.floor_divide(shape, 20))
    wafer[130:136] = wafer[:, 171:175] = 40
    return wafer


def add_noise(rng, image, sigma=2):
    return image + rng.normal(0, sigma, image.shape)


def create_matrix(shape, shift=(0, 0), degrees=0, scale=1, tilt=0):
    """Return a transform of (x, y, 1) about the center of an image."""
    centering = np.eye(3)
    centering[:2, 2] = (np.array(shape[::-1]) - 1) / 2
    matrix = Rotation.from_euler("z", degrees, degrees=True).as_matrix() * [scale, scale, 1]
    matrix[:2, 2], matrix[2, 0] = shift, tilt
    return centering @ matrix @ np.linalg.inv(centering)


def warp_image(image, matrix, mode="reflect"):
    return warp(image, np.linalg.inv(matrix), order=3, mode=mode, preserve_range=True)


def measure_error(actual, expected, shape):
    points = (np.argwhere(np.ones((4, 4))) + 1) * 0.2 * shape[::-1]
    offsets = ProjectiveTransform(actual)(points) - ProjectiveTransform(expected)(points)
    return np.linalg.norm(offsets, axis=1).mean()


def assert_unchanged(before, after, **options):
    source = create_source(after)
    registration = register_images(create_source(before), source, **options)
    assert (registration.kind, registration.shift) == (None, (0, 0, 0))
    assert registration.after is source
    assert np.array_equal(registration.matrix, np.eye(len(registration.matrix)))


@pytest.mark.parametrize(
    ("kind", "motion"),
    [
        ("shift", {"shift": (0.5, -0.4)}),
        ("shift", {"shift": (61.3, -40.6)}),
        ("rigid", {"degrees": 0.3}),
        ("rigid", {"degrees": 5, "shift": (3, 9)}),
        ("rigid", {"degrees": 117}),
        ("affine", {"degrees": 2, "scale": 1.01}),
        ("affine", {"degrees": -40, "scale": 0.75}),
        ("perspective", {"degrees": 10, "tilt": 6e-4}),
    ],
)
def test_photograph_is_registered_with_the_simplest_model(rng, kind, motion):
    photograph = ndimage.gaussian_filter(skimage.data.camera()[60:380, 100:460].astype(float), 0.7)
    expected = create_matrix(photograph.shape, **motion)
    after = 0.7 * warp_image(photograph, expected) + 20
    registration = register_arrays(add_noise(rng, photograph), add_noise(rng, after))
    assert registration.kind == kind
    assert measure_error(registration.matrix, expected, photograph.shape) < 0.1
    registered = collect_blocks(registration.after).fill_invalid(np.nan)[0, 0]
    assert np.nanstd(registered - 0.7 * photograph) < 2.5


def add_bright_object(image):
    image[40:100, 30:110] = 5000
    return image


def add_nodata(image):
    image[np.random.default_rng(1).random(image.shape) < 0.05] = np.nan
    image[:, :60] = np.nan
    return image


@pytest.mark.parametrize(
    "modify_image",
    [
        lambda image: (image**2).astype(np.uint16),
        lambda image: -image,
        lambda image: image * 1e-12,
        lambda image: image + 1e9,
        lambda image: image + np.linspace(0, 900, image.shape[1]),
        lambda image: np.stack([image * 0, 1 - image, image**2, image, image, -image])[:, None],
        add_bright_object,
        add_nodata,
    ],
)
def test_shift_is_robust_to_brightness_channels_change_and_nodata(rng, modify_image):
    scene = generate_texture(rng)
    after = modify_image(add_noise(rng, ndimage.shift(scene, (-5.3, 8.6), mode="grid-wrap")))
    shift = register_images(
        create_source(add_noise(rng, scene)), create_source(after), max_kind="shift"
    ).shift
    assert shift == pytest.approx((0, 5.3, -8.6), abs=0.08)


def test_identical_nodata_masks_do_not_bias_the_estimate(rng):
    scene = generate_texture(rng)
    after = ndimage.shift(scene, (-2.4, -3.7), mode="grid-wrap")
    assert register_arrays(add_nodata(scene), add_nodata(after)).shift == pytest.approx(
        (0, 2.4, 3.7), abs=0.08
    )


@pytest.mark.parametrize(("sigma", "noise_sigma"), [(14, 6), (4, 40)], ids=["defocused", "noisy"])
def test_shift_is_found_at_a_coarse_level_if_fine_detail_is_noise(rng, sigma, noise_sigma):
    scene = generate_texture(rng, (500, 500), sigma)
    pair = (add_noise(rng, image, noise_sigma) for image in (scene, np.roll(scene, (-26, 13), (0, 1))))
    assert register_arrays(*pair).shift == pytest.approx((0, 26, -13), abs=0.7)


def test_meridian_flip_copies_pixels(rng):
    sky = generate_stars(rng)
    exposure = rng.poisson(sky).astype(np.uint16)
    after = np.roll(np.rot90(exposure, 2), (7, -12), (0, 1))
    registration = register_arrays(rng.poisson(sky), after)
    data, valid = collect_blocks(registration.after)
    assert registration.matrix.tolist() == [[-1, 0, 387], [0, -1, 406], [0, 0, 1]]
    assert data.dtype == np.uint16
    assert valid.sum() == 393 * 388
    assert np.array_equal(data[valid], exposure[valid[0, 0]])


@pytest.mark.parametrize("degrees", [1.5, 33, 181])
def test_rotated_star_field_is_registered(rng, degrees):
    sky = generate_stars(rng)
    expected = create_matrix(sky.shape, (6, -4), degrees)
    registration = register_arrays(rng.poisson(sky), rng.poisson(warp_image(sky, expected)))
    assert measure_error(registration.matrix, expected, sky.shape) < 0.1


@pytest.mark.parametrize("origin", [(0, 0), (3, 5)])
def test_image_of_another_size_is_copied_onto_the_grid(rng, origin):
    scene = generate_texture(rng)
    after = add_noise(rng, scene)[origin[0] : -4, origin[1] :]
    registration = register_arrays(add_noise(rng, scene), after)
    data, valid = collect_blocks(registration.after)
    assert (registration.kind, registration.shift) == ("shift", (0, *origin))
    assert data.shape[2:] == scene.shape
    assert np.array_equal(data[valid], after.ravel())


@pytest.mark.parametrize("shift", [(23, -38), (2, 41), (4, 3)])
def test_repeating_pattern_is_registered_to_the_right_period(rng, shift):
    wafer = generate_wafer(rng)
    after = np.roll(wafer, np.negative(shift), (0, 1))
    assert register_arrays(add_noise(rng, wafer), add_noise(rng, after)).shift == (0, *shift)


def test_max_kind_limits_the_model(rng):
    scene = generate_texture(rng)
    after = warp_image(scene, create_matrix(scene.shape, (4, 2), 0.3, 1.004))
    kinds = [register_arrays(scene, after, max_kind=kind).kind for kind in ("shift", "rigid", "perspective")]
    assert kinds == ["shift", "rigid", "affine"]


@pytest.mark.parametrize("degrees", [(2, -1, 0), (18, -6, 7)])
def test_anisotropic_volume_is_registered_rigidly(rng, degrees):
    spacing, shape = np.array([3.0, 1, 1]), (28, 90, 80)
    volume = generate_texture(rng, shape, (1.2, 2.5, 2.5)) + generate_texture(rng, shape, (3, 9, 9))
    rotation = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    linear, center = rotation * spacing / spacing[:, None], np.divide(shape, 2)
    offset = center - linear @ center + [0.7, -3.2, 2]
    before = ndimage.affine_transform(volume, linear, offset, mode="reflect")
    registration = register_arrays(
        add_noise(rng, before), add_noise(rng, volume), spacing=Spacing(*spacing, "mm")
    )
    assert registration.kind == "rigid"
    np.testing.assert_allclose(registration.matrix[2::-1, 2::-1], linear, atol=0.005)
    assert registration.matrix[2::-1] @ [*center[::-1], 1] == pytest.approx(linear @ center + offset, abs=0.1)


def test_thin_stack_is_registered_in_its_planes(rng):
    stack = generate_texture(rng, (3, 100, 100))
    registration = register_arrays(stack, np.roll(stack, (3, -2), (1, 2)))
    assert registration.shift == (0, -3, 2)
    assert registration.matrix.shape == (4, 4)


def test_mask_excludes_a_static_overlay(rng):
    before = generate_texture(rng)
    after = np.roll(before, 3, axis=1)
    after[:, :70] = before[:, :70]
    mask = create_source(np.indices(before.shape)[1] >= 70)
    assert_unchanged(before, after)
    assert register_arrays(before, after, mask=mask).shift == (0, 0, -3)


@pytest.mark.parametrize("background", ["flat", "textured", "faint"])
@pytest.mark.parametrize("noise_sigma", [0, 2])
@pytest.mark.parametrize("has_mask", [False, True])
def test_moved_object_is_not_registered(rng, background, noise_sigma, has_mask):
    side = 80 if background == "flat" else 140
    before = generate_texture(rng) * {"flat": 0, "textured": 1, "faint": 0.15}[background]
    after, mask = before.copy(), np.zeros(before.shape, bool)
    item = 2 * generate_texture(rng, (side, side))
    before[20 : 20 + side, 30 : 30 + side] = after[26 : 26 + side, 39 : 39 + side] = item
    mask[20:110, 30:120] = True
    pair = (add_noise(rng, image, noise_sigma) for image in (before, after))
    assert_unchanged(*pair, mask=create_source(mask) if has_mask else None)


@pytest.mark.parametrize(
    "scene",
    [
        "aligned",
        "subpixel",
        "noise",
        "unrelated",
        "changed",
        "wafer",
        "constant",
        "stripes",
        "nodata",
        "tiny",
    ],
)
def test_pair_without_a_clear_misalignment_is_unchanged(rng, scene):
    texture, wafer, noise = generate_texture(rng), generate_wafer(rng), rng.normal(size=(2, 200, 240))
    columns = np.indices(texture.shape)[1]
    before, after = {
        "aligned": texture + 20 * noise,
        "subpixel": (texture, ndimage.shift(texture, 0.15, mode="grid-wrap") + noise[0]),
        "noise": noise,
        "unrelated": (texture, generate_texture(rng)),
        "changed": (texture, np.where(columns < 170, generate_texture(rng), texture)),
        "wafer": (add_noise(rng, wafer), add_noise(rng, wafer)),
        "constant": noise * 0 + 7,
        "stripes": noise + 9 * np.sin(columns / 2),
        "nodata": noise * np.nan,
        "tiny": noise[:, :1, :7],
    }[scene]
    assert_unchanged(before, after)


def test_smoothing_by_interpolation_is_not_an_improvement(rng):
    """A shift by half a pixel would halve the variance of the noise, which dominates the residual."""
    scene = generate_texture(rng, sigma=6)
    assert_unchanged(scene, add_noise(rng, ndimage.shift(scene, 0.5, mode="grid-wrap"), 8))


def test_edited_copy_with_an_inserted_row_is_unchanged(rng):
    page = generate_texture(rng, (600, 240)).round()
    edited = page.copy()
    edited[60:] = page[40:-20]
    assert_unchanged(page, edited)


def test_large_image_with_one_valid_corner_is_registered_with_bounded_reads(rng):
    class BoundedSource(ArraySource):
        def read(self, box):
            assert box.size <= 1 << 20
            return super().read(box)

    images = np.full((2, 1, 1, 1500, 1600), np.nan, np.float32)
    scene = generate_texture(rng, (400, 400), 3)
    images[:, 0, 0, 1000:1400, 100:500] = scene, ndimage.shift(scene, (-41.3, 17.5), mode="grid-wrap")
    parameters = RegistrationParameters(max_loaded_pixel_count=1 << 19)
    registration = register_images(*map(BoundedSource, images), parameters=parameters)
    assert registration.shift == pytest.approx((0, 41.3, -17.5), abs=0.05)


def test_check_of_a_large_aligned_pair_reads_a_small_sample(rng):
    class CountingSource(ArraySource):
        def read(self, box):
            sizes.append(box.size)
            return super().read(box)

    sizes = []
    row = rng.integers(0, 255, 8192 * 101, np.uint8)
    image = np.lib.stride_tricks.as_strided(row, (1, 1, 8192, 8192), (0, 0, 100, 1))
    assert register_images(CountingSource(image), CountingSource(image)).kind is None
    assert sum(sizes) < 0.005 * image.size


def test_check_of_an_aligned_pair_imports_only_numpy():
    code = """
import sys, numpy as np
from brightcli.blocks import ArraySource
from brightcli.engine.registration import register_images
image = ArraySource(np.random.default_rng(0).random((1, 1, 200, 200)))
register_images(image, image)
sys.exit(bool({"scipy", "skimage", "cv2"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_fixed_pattern_in_blank_areas_does_not_hide_a_shift(rng):
    scene, fixed_pattern = generate_texture(rng, (300, 300)), rng.normal(0, 2, (300, 300))
    scene[105:195] = 120
    pair = (add_noise(rng, image + fixed_pattern) for image in (scene, np.roll(scene, (4, -9), (0, 1))))
    assert register_arrays(*pair).shift == (0, -4, 9)
