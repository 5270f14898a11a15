import warnings
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import block_reduce

from brightcli.blocks import ArraySource, Box, Grid
from brightcli.blocks.downsampling import downsample_source

SHAPES = st.tuples(*[st.integers(1, 7)] * 3)


@pytest.mark.parametrize("reduction", ["mean", "min", "max"])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    factors=SHAPES,
    step=SHAPES,
    mask_channel_count=st.sampled_from([0, 1, 2]),
    dtype=st.sampled_from(["u1", "i2", "f8"]),
)
def test_downsampling_matches_scikit_image_across_blocks_and_invalid_pixels(
    reduction, factors, step, mask_channel_count, dtype
):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (2, 5, 13, 11)).astype(dtype)
    valid = rng.random((mask_channel_count, 5, 13, 11)) < 0.6 if mask_channel_count else None
    box = Box((1, 2, 0), (5, 13, 10))
    with mock.patch.object(Grid, "plan", lambda spatial_shape, *_: Grid(spatial_shape, step)):
        actual = downsample_source(ArraySource(data, valid), factors, reduction, box)
    cropped = np.where(valid if mask_channel_count else True, data, np.nan)[box.slices]
    with warnings.catch_warnings(action="ignore"):
        expected = block_reduce(cropped, (1, *factors), getattr(np, f"nan{reduction}"), np.nan)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
