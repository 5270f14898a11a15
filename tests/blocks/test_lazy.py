import numpy as np
import pytest
from scipy import ndimage

from brightcli.blocks import (
    ArraySource,
    Block,
    Box,
    Runtime,
    collect_blocks,
    crop_source,
    map_blocks,
    use_runtime,
)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("shape", [(1, 1, 300, 9000), (1, 40, 130, 150)])
def test_kernel_with_halo_equals_filter_of_full_array(shape, thread_count):
    data = np.random.default_rng(0).random(shape, np.float32)

    def dilate_block(_, block):
        return Block(ndimage.maximum_filter(block.data, (1, 3, 15, 15)))

    with use_runtime(Runtime(thread_count=thread_count)):
        result = collect_blocks(map_blocks(dilate_block, ArraySource(data), halo=(1, 7, 7)))
    np.testing.assert_array_equal(result.data, dilate_block(None, Block(data)).data)


def test_crop_equals_array_slice_across_blocks():
    data = np.random.default_rng(0).random((2, 3, 700, 600), np.float32)
    source = ArraySource(data, data > 0.1, "image.tif")
    box = Box((1, 30, 7), (3, 690, 555))
    result = collect_blocks(crop_source(source, box))
    expected = data[:, 1:3, 30:690, 7:555]
    np.testing.assert_array_equal(result.data, expected)
    np.testing.assert_array_equal(result.valid, expected > 0.1)
    assert crop_source(source, box).name == "image.tif"
    assert crop_source(source, box, "detail").name == "detail"
