import numpy as np

from brightcli.blocks import ArraySource, apply_mask, sample_patches


def test_sample_includes_a_small_valid_region_of_a_large_image():
    mask = np.zeros((1, 1, 3000, 3000), np.uint8)
    mask[..., 1000:1020, 2000:2030] = 1
    (block,) = sample_patches(apply_mask(ArraySource(mask), ArraySource(mask)), budget=1 << 16)
    assert block.valid.sum() == 600


def test_sample_covers_all_quadrants_evenly():
    rows, columns = np.indices((2048, 2048), np.float32)
    (block,) = sample_patches(ArraySource(np.stack([rows, columns])[:, None]), budget=1 << 18)
    counts, *_ = np.histogram2d(*block.data.reshape(2, -1), bins=2, range=[(0, 2048)] * 2)
    np.testing.assert_allclose(counts, 1 << 16, rtol=0.2)
