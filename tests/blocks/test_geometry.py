import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from brightcli.blocks import Grid

SPATIAL_SHAPES = st.tuples(st.integers(1, 40), st.integers(1, 3000), st.integers(1, 30000))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(SPATIAL_SHAPES, st.integers(1, 13), st.integers(0, 20))
def test_grid_partitions_the_image_into_aligned_blocks(spatial_shape, channel_count, radius):
    grid = Grid.plan(spatial_shape, channel_count, (radius, radius, radius))
    boxes = list(grid)
    assert sum(box.size for box in boxes) == np.prod(spatial_shape)
    assert len({box.start for box in boxes}) == len(boxes)
    assert all(start % step == 0 for box in boxes for start, step in zip(box.start, grid.step, strict=True))
    assert all(grid.step[axis] == spatial_shape[axis] or grid.step[axis] % 16 == 0 for axis in (1, 2))
