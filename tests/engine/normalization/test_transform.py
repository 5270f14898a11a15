"""Applying fits: rounding, clipping, and one fit for each frame or plane."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from brightcli.blocks import ArraySource, BlockCollector, Box, collect_blocks
from brightcli.engine.normalization.frames import fit_frames
from brightcli.engine.normalization.result import ChannelFit, ImageFit
from brightcli.engine.normalization.settings import NormalizeSettings
from brightcli.engine.normalization.transform import apply_fits, transform_source
from brightcli.errors import BrightcliError, ClippingWarning

PER_FRAME = NormalizeSettings(mode="per-frame")


def create_fit(*lines):
    return ImageFit(tuple(ChannelFit(a=gain, b=offset) for gain, offset in lines))


def apply_and_collect(frames, fits, dtype):
    """Return the result of `apply_fits` and the block of each frame."""
    collectors = [
        BlockCollector(frame.channel_count, Box.from_shape(frame.spatial_shape), dtype) for frame in frames
    ]
    return apply_fits(frames, fits, dtype, collectors), [collector.block for collector in collectors]


def create_bleaching_stack():
    """Return [5, 64, 64]: a moving texture whose contrast falls by a factor of 0.7 in each frame."""
    texture = 1000 + 2000 * ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(64, 64)), 3)
    return np.array([np.roll(texture, 9 * index, axis=0) * 0.7**index + 50 for index in range(5)])


@pytest.mark.filterwarnings("error")
@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.floats(-300, 300),
    st.floats(-500, 500),
    st.sampled_from(["u1", "i2", "u2", "i4"]),
    st.sampled_from(["u1", "f4"]),
)
def test_values_are_rounded_and_clipped_and_counted(gain, offset, output_dtype, input_dtype):
    rng = np.random.default_rng(0)
    image, valid = rng.integers(0, 256, (2, 1, 400, 400)).astype(input_dtype), rng.random((400, 400)) > 0.1
    source, fit = ArraySource(image, valid[None, None]), create_fit((gain, offset), (0.25, 1))
    applied, (block,) = apply_and_collect([source], [fit], output_dtype)
    unclipped = np.rint(gain * image[0, 0].astype(float) + offset)[valid]
    expected = unclipped.clip(np.iinfo(output_dtype).min, np.iinfo(output_dtype).max)
    assert np.array_equal(block.data[0, 0][valid], expected)
    assert np.array_equal(block.valid[0, 0], valid)
    assert applied.clipped_counts.tolist() == [[np.count_nonzero(unclipped != expected), 0]]
    assert np.array_equal(collect_blocks(transform_source(source, fit, output_dtype)).data, block.data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["i8", "u8", "f2", "f4"])
def test_overflow_saturates_at_a_finite_value(dtype):
    source = ArraySource(np.array([1e40, 1, np.nan]).reshape(1, 1, 1, 3))
    applied, (block,) = apply_and_collect([source], [create_fit((2, 0))], dtype)
    saturated_value, regular_value, _ = block.data.ravel()
    assert 6e4 < float(saturated_value) < np.inf
    assert (regular_value, applied.clipped_counts.sum()) == (2, 1)


@pytest.mark.parametrize(("offset", "expected_types"), [(158, []), (159, [ClippingWarning])])
def test_warning_requires_over_one_percent_of_all_frames_clipped(offset, expected_types):
    frame = ArraySource(np.arange(100).reshape(1, 1, 10, 10))
    applied, _ = apply_and_collect([frame, frame], [create_fit((1, 0)), create_fit((1, offset))], "u1")
    assert applied.clipped_counts.tolist() == [[0], [99 + offset - 255]]
    assert [type(warning) for warning in applied.warnings] == expected_types


@pytest.mark.parametrize("as_planes", [True, False])
def test_per_frame_fits_restore_the_contrast_of_moving_content(as_planes):
    stack = create_bleaching_stack()
    frames = [ArraySource(stack[None])] if as_planes else [ArraySource(plane[None, None]) for plane in stack]
    fits = fit_frames(frames, 1, replace(PER_FRAME, method="moments")).fits
    assert [fit.channels[0].a for fit in fits] == pytest.approx(0.7 ** (1 - np.arange(5)))
    _, blocks = apply_and_collect(frames, fits, "f8")
    result = np.concatenate([block.data[0] for block in blocks])
    assert result.std(axis=(1, 2)) == pytest.approx([stack[1].std()] * 5)


def test_mask_has_one_frame_or_one_for_each_frame():
    stack = [ArraySource(create_bleaching_stack()[None], name="stack.tif")]
    masks = np.arange(64)[:, None] < np.arange(10, 60, 10)[:, None, None] + np.zeros(64)
    fits = fit_frames(stack, 0, PER_FRAME, mask=[ArraySource(masks[None])]).fits
    assert [fit.channels[0].pixels for fit in fits] == [640, 1280, 1920, 2560, 3200]
    fits = fit_frames(stack, 0, PER_FRAME, mask=[ArraySource(masks[None, 1:2])]).fits
    assert [fit.channels[0].pixels for fit in fits] == [1280] * 5
    with pytest.raises(BrightcliError, match=r"has 2 frames but stack\.tif has 5"):
        fit_frames(stack, 0, PER_FRAME, mask=[ArraySource(masks[None, :2])])
    with pytest.raises(BrightcliError, match="between 0 and 4"):
        fit_frames(stack, 5, PER_FRAME)
