"""The default fit of a stack: noise, outliers, blank frames and the choice of the reference frame."""

import numpy as np
import pytest
from scipy import ndimage

from brightcli.engine.normalization.frames import fit_frames
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.errors import DegenerateImageError
from tests.support.scenes import create_source

DECAY = np.exp(-0.25 * np.arange(8))


def generate_spots(rng, peak, sigma=4, count=20):
    points = np.zeros((128, 128))
    points[tuple(rng.integers(15, 113, (2, count)))] = rng.uniform(0.25, 1, count)
    return peak * 2 * np.pi * sigma**2 * ndimage.gaussian_filter(points, sigma)


def generate_stack(rng, peak=200, decay=DECAY, **options):
    """Return frames with shot noise, read noise of sigma 3 and an offset of 100."""
    return rng.normal(rng.poisson(np.multiply.outer(decay, generate_spots(rng, peak, **options))) + 100, 3)


def fit_stack(frames, reference_frame=None, **settings):
    sources = [create_source(frame, name="stack.tif") for frame in frames]
    return fit_frames(sources, reference_frame, NormalizeSettings(mode="per-frame", **settings))


def get_frame_gains(stack, channel=0):
    return np.array([fit.channels[channel].a for fit in stack.fits])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("peak", "sigma"), [(30, 4), (100, 1.5), (3000, 4)])
def test_noise_does_not_bias_the_gain(seed, peak, sigma):
    stack = fit_stack(generate_stack(np.random.default_rng(seed), peak, sigma=sigma))
    ratios = get_frame_gains(stack) * DECAY
    assert ratios == pytest.approx(1, abs=0.15)  # The last frames have only a few thousand photons.
    assert ratios.mean() == pytest.approx(1, abs=0.05)
    assert (stack.reference_frame, stack.blank_frames) == (0, ())


@pytest.mark.parametrize("frames", [0, -1, slice(None)], ids=["first", "last", "all"])
@pytest.mark.parametrize(
    "pixels",
    [np.s_[30, 40], np.s_[5::17, 3::19], np.s_[60, 20:50], np.s_[2:7, 2:7]],
    ids=["hot pixel", "49 hot pixels", "cosmic ray", "dust"],
)
def test_outliers_hardly_affect_the_gain(frames, pixels):
    rng = np.random.default_rng(0)
    stack = generate_stack(rng)
    stack[frames][..., *pixels] += rng.uniform(5000, 20000, stack[frames][..., *pixels].shape)
    assert get_frame_gains(fit_stack(stack)) == pytest.approx(1 / DECAY, rel=0.1)


def test_content_may_move():
    stack = generate_stack(np.random.default_rng(1))
    moved = [np.rot90(frame, index) for index, frame in enumerate(stack)]
    assert get_frame_gains(fit_stack(moved)) == pytest.approx(1 / DECAY, rel=0.03)


@pytest.mark.parametrize("method", [None, "ols", "robust", "moments"])
@pytest.mark.parametrize("kind", ["zero", "invalid", "noise", "fixed pattern"])
def test_blank_frames_are_unchanged_named_and_never_the_reference(method, kind):
    rng = np.random.default_rng(2)
    frames = generate_stack(rng, 3000)
    noise = rng.normal(100, 3, frames[:3].shape)
    blank = {"zero": 0, "invalid": np.nan, "noise": noise, "fixed pattern": noise + rng.normal(0, 2, 128)}
    frames[[0, 1, 5]] = blank[kind]
    stack = fit_stack(frames, method=method)
    assert (stack.reference_frame, stack.blank_frames) == (2, (0, 1, 5))
    expected_gains = DECAY[2] / DECAY
    expected_gains[[0, 1, 5]] = 1
    assert get_frame_gains(stack) == pytest.approx(expected_gains, rel=0.02)
    assert stack.fits[5].channels[0].b == 0
    (warning,) = [warning for fit in stack.fits for warning in fit.warnings]
    assert "stack.tif: frames 0-1, 5 are blank" in str(warning)


def test_blank_channel_is_unchanged_while_the_others_are_fitted():
    rng = np.random.default_rng(3)
    frames = np.stack([generate_stack(rng), generate_stack(rng)], axis=1)
    frames[3, 1] = rng.normal(100, 3, (128, 128))
    stack = fit_stack(frames)
    assert get_frame_gains(stack) == pytest.approx(1 / DECAY, rel=0.03)
    assert (stack.fits[3].channels[1].a, stack.fits[3].channels[1].b, stack.blank_frames) == (1, 0, ())
    (warning,) = [warning for fit in stack.fits for warning in fit.warnings]
    assert "frame 3 is blank in channel 1" in str(warning)


def test_faint_first_frame_is_fitted_but_is_not_the_reference():
    stack = fit_stack(generate_stack(np.random.default_rng(4), 3000, np.array([0.05, 1, 0.9, 0.8])))
    assert get_frame_gains(stack) == pytest.approx([20, 1, 1 / 0.9, 1 / 0.8], rel=0.02)


def test_texture_as_fine_as_noise_is_not_blank():
    frames = np.multiply.outer(DECAY, np.random.default_rng(5).random((64, 64)))
    assert get_frame_gains(fit_stack(frames)) == pytest.approx(1 / DECAY)


def test_blank_reference_frame_or_stack_is_rejected():
    frames = generate_stack(np.random.default_rng(6))
    frames[1] = 0
    with pytest.raises(DegenerateImageError, match="frame 1: the reference frame is blank"):
        fit_stack(frames, 1)
    with pytest.raises(DegenerateImageError, match="1 of 2 frames"):
        fit_stack(frames[:2])


def test_paper_fits_every_frame_to_frame_0_by_least_squares():
    frames = generate_stack(np.random.default_rng(7), decay=np.array([0, 1, 0.5]))
    expected_gains = [np.polyfit(frame.ravel(), frames[0].ravel(), 1)[0] for frame in frames]
    assert get_frame_gains(fit_stack(frames, paper=True)) == pytest.approx(expected_gains)
