import tracemalloc
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest

from brightcli.blocks import collect_blocks
from brightcli.engine.normalization.joint import fit_joint
from brightcli.engine.normalization.latent import compute_latent_image
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.errors import DegenerateImageError, PoorFitWarning
from tests.support.scenes import create_source, generate_scene, get_gains

JOINT_SETTINGS = NormalizeSettings(mode="joint")
GAINS = np.array([0.5, 0.7, 0.8, 0.9, 1.0, 1.3, 1.6, 2.0])


def create_openers(images):
    return [
        partial(nullcontext, create_source(image, name=f"{index}.tif")) for index, image in enumerate(images)
    ]


def generate_series(size=200, noisy_index=2):
    rng = np.random.default_rng(0)
    truth = generate_scene(rng, size)[0]
    noise = np.where(np.arange(8) == noisy_index, 200, 10)
    return truth, [
        gain * (truth + rng.normal(0, sigma, truth.shape)) + 30 * gain
        for gain, sigma in zip(GAINS, noise, strict=True)
    ]


def compute_output_gains(joint):
    return np.array([get_gains(fit)[0] for fit in joint.fits]) * GAINS[: len(joint.fits)]


@pytest.mark.parametrize("size", [200, 600])
def test_noisy_image_is_an_outlier_and_does_not_bias_the_fit(size):
    truth, images = generate_series(size)
    joint = fit_joint(create_openers(images), JOINT_SETTINGS)
    assert np.ptp(compute_output_gains(joint)) < 0.02
    assert (joint.fits[4].channels[0].a, joint.fits[4].channels[0].b) == pytest.approx((1, 0), abs=1e-9)
    assert joint.noise[:, 0] == pytest.approx([10, 10, 200, 10, 10, 10, 10, 10], rel=0.05)
    assert (joint.outliers, joint.warnings) == ((2,), ())
    (warning,) = joint.fits[2].warnings
    assert isinstance(warning, PoorFitWarning)
    assert "2.tif: the image is an outlier" in str(warning)
    latent = collect_blocks(compute_latent_image(create_openers(images), joint)).data[0, 0]
    assert np.sqrt(np.mean((latent - truth - 30) ** 2)) == pytest.approx(10 / 7**0.5, rel=0.05)


def test_fit_is_independent_of_image_order():
    _, images = generate_series()
    order = [2, 7, 0, 5, 1, 3, 6, 4]
    original, shuffled = (
        fit_joint(create_openers(ordering), JOINT_SETTINGS)
        for ordering in (images, [images[index] for index in order])
    )
    for index, fit in zip(order, shuffled.fits, strict=True):
        expected = original.fits[index].channels[0]
        assert (fit.channels[0].a, fit.channels[0].b) == pytest.approx((expected.a, expected.b), abs=1e-7)


@pytest.mark.parametrize("size", [150, 600])
def test_invalid_and_clipped_pixels_may_differ_between_images(size):
    truth, images = generate_series(size, noisy_index=None)
    for index, image in enumerate(images):
        image[index * size // 12 : (index + 5) * size // 12] = np.nan
        image[0, 0] = np.nan
    images[7] = images[7].clip(0, 2200)
    joint = fit_joint(create_openers(images), JOINT_SETTINGS)
    assert np.ptp(compute_output_gains(joint)) < 0.01
    latent = collect_blocks(compute_latent_image(create_openers(images), joint))
    assert np.argwhere(~latent.valid[0, 0]).tolist() == [[0, 0]]
    assert np.nanstd(latent.data[0, 0] - truth) < 6


@pytest.mark.parametrize("parameter", ["mask", "weights"])
def test_mask_and_weights_select_pixels(parameter):
    _, images = generate_series(noisy_index=None)
    images[0][:, 80:] *= 3
    selection = create_source(np.broadcast_to(np.arange(200) < 80, (200, 200)))
    joint = fit_joint(create_openers(images), JOINT_SETTINGS, **{parameter: selection})
    assert np.ptp(compute_output_gains(joint)) < 0.01
    assert joint.fits[0].channels[0].pixels == 200 * 80


@pytest.mark.filterwarnings("error")
def test_two_images_exact_copies_and_a_constant_channel_are_supported():
    _, images = generate_series(64, noisy_index=None)
    for subset in (images[:2], [images[0] * gain / GAINS[0] for gain in GAINS]):
        two_channel_images = [np.stack([image, 0 * image]) for image in subset]
        joint = fit_joint(create_openers(two_channel_images), JOINT_SETTINGS)
        assert np.ptp(compute_output_gains(joint)) < 0.005
        assert (joint.outliers, joint.warnings) == ((), ())
        assert collect_blocks(compute_latent_image(create_openers(two_channel_images), joint)).valid is None


def test_unrelated_image_is_an_outlier_with_a_finite_gain():
    _, images = generate_series(noisy_index=None)
    images[1] = np.random.default_rng(1).normal(500, 20, images[1].shape)
    joint = fit_joint(create_openers(images), JOINT_SETTINGS)
    assert joint.outliers == (1,)
    assert get_gains(joint.fits[1]) == pytest.approx(10, rel=0.05)


def test_moving_content_is_rejected_unless_fitted_by_moments():
    images = [
        np.roll(image, 20 * index, axis=0) for index, image in enumerate(generate_series(noisy_index=None)[1])
    ]
    with pytest.raises(DegenerateImageError, match="`method='moments'`"):
        fit_joint(create_openers(images), JOINT_SETTINGS)
    joint = fit_joint(create_openers(images), NormalizeSettings(mode="joint", method="moments"))
    assert np.ptp(compute_output_gains(joint)) < 0.01


def test_images_must_be_linked_by_a_chain_of_overlaps():
    _, images = generate_series(noisy_index=None)
    for image, start in zip(images, (0, 120, 60), strict=False):
        image[:start], image[start + 80 :] = np.nan, np.nan
    assert np.ptp(compute_output_gains(fit_joint(create_openers(images[:3]), JOINT_SETTINGS))) < 0.02
    with pytest.raises(DegenerateImageError, match=r"1\.tif: .* in common with 0\.tif"):
        fit_joint(create_openers(images[:2]), JOINT_SETTINGS)


def test_constant_image_is_rejected_by_name():
    _, images = generate_series(32)
    with pytest.raises(DegenerateImageError, match=r"8\.tif: the image is constant"):
        fit_joint(create_openers([*images, np.ones((32, 32))]), JOINT_SETTINGS)


def test_500_frames_are_opened_once_each_in_bounded_memory():
    rng = np.random.default_rng(2)
    truth, noise = generate_scene(rng, 256)[0], rng.normal(0, 10, 256 * 256 + 500 * 37)
    opened_indices, open_indices = [], []

    @contextmanager
    def open_frame(index):
        assert not open_indices
        opened_indices.append(index)
        open_indices.append(index)
        yield create_source(
            (1 - index / 1000) * (truth + noise[index * 37 :][: truth.size].reshape(truth.shape))
        )
        open_indices.pop()

    tracemalloc.start()
    joint = fit_joint([partial(open_frame, index) for index in range(500)], JOINT_SETTINGS)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert opened_indices == list(range(500))
    assert peak_bytes < 120 << 20  # The frames total 250 MiB.
    assert [get_gains(fit)[0] * (1 - index / 1000) for index, fit in enumerate(joint.fits)] == pytest.approx(
        [0.75] * 500, rel=0.01
    )
