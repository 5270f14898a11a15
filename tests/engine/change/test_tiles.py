"""Images that are larger than the training sample, and are therefore segmented in tiles."""

import math

import numpy as np
import pytest
from scipy import ndimage

from brightcli import detect, subtract
from brightcli.blocks import Box, Runtime, use_runtime
from brightcli.engine.change.sparse_map import PIXEL_DTYPE, SparseMap
from brightcli.engine.change.tiles import WindowPlanner
from brightcli.engine.change.training import SamplingParameters, compute_coordinates
from tests.support.changes import generate_arrays

SIDE = math.isqrt(SamplingParameters().max_complete_pixel_count) + 16


@pytest.fixture(scope="module")
def large_pair():
    """A pair with changes in two corners, and a band that crosses every column of tiles."""
    truth = np.zeros((SIDE, SIDE), bool)
    truth[:12, :12] = truth[-9:, -20:] = truth[SIDE // 3 - 5 : SIDE // 3 + 5, 30:-30] = True
    return generate_arrays("float", side=SIDE, truth=truth, sigmas=20)


def run_with_threads(operation, before, after, thread_count):
    with use_runtime(Runtime(thread_count=thread_count)):
        return operation(before, after, align=False)


def test_tiled_mask_equals_ground_truth_for_any_thread_count(large_pair):
    before, after, truth = large_pair
    serial, parallel = (run_with_threads(detect, before, after, count) for count in (1, 3))
    np.testing.assert_array_equal(serial.mask, truth)
    np.testing.assert_array_equal(serial.map <= serial.level, truth)
    np.testing.assert_array_equal(parallel.mask, truth)
    np.testing.assert_array_equal(parallel.map, serial.map)


def test_sampled_map_is_uniform_and_independent_of_thread_count(large_pair):
    before, after, truth = large_pair
    serial, parallel = (run_with_threads(subtract, before, after, count).map for count in (1, 3))
    np.testing.assert_array_equal(parallel, serial)
    assert np.mean(serial[~truth] <= 0.01) == pytest.approx(0.01, rel=0.15)
    assert serial[truth].max() < 1e-4


def test_tiled_regions_have_the_signed_change_and_respect_the_mask(large_pair):
    before, after, truth = large_pair
    valid = np.ones(truth.shape, bool)
    valid[:, 500:600] = False
    result = detect(before, after, mask=valid, align=False, difference=True)
    np.testing.assert_array_equal(result.mask, truth & valid)
    assert result.valid_pixels == valid.sum()
    for label, region in enumerate(result.regions, 1):
        assert region.mean_change == pytest.approx(result.difference[result.labels == label].mean(), rel=0.01)


@pytest.mark.parametrize("shape", [(1, 300, 400), (40, 50, 60), (1, 5000, 1)])
@pytest.mark.parametrize("density", [2e-4, 0.01, 1])
def test_windows_cover_each_candidate_once_and_have_their_context(shape, density):
    candidates = np.random.default_rng(0).random(shape) < density
    radii, halo = (tuple(radius if size > 1 else 0 for size in shape) for radius in (2, 5))
    image, planner = Box.from_shape(shape), WindowPlanner(radii, halo, 20_000)
    counts = np.zeros(shape, int)
    for windows in planner.group_windows(list(planner.find_cores(candidates, image, image)), image):
        assert len({window.box.shape[:2] for window in windows}) == 1
        for core, box in windows:
            counts[core.slices[1:]] += 1
            context = core.expand_by_halo(halo, shape)
            assert box.intersect(context) == context
            assert box.intersect(image) == box
    assert counts.max() <= 1
    assert counts[ndimage.maximum_filter(candidates, [2 * radius + 1 for radius in radii])].all()


@pytest.mark.parametrize("shape", [(1, 40, 50), (9, 20, 30)])
def test_sparse_map_reads_any_box(shape):
    rng = np.random.default_rng(0)
    expected = np.where(rng.random(shape) < 0.3, rng.random(shape), 1).astype(np.float32)
    sparse = SparseMap(shape, "map")
    for tile in Box.from_shape(shape).split((4, 16, 13)):
        values = expected[tile.slices[1:]].ravel()
        records = [(index, value, -value) for index, value in enumerate(values) if value < 1]
        sparse.add_pixels(tile, np.array(records, PIXEL_DTYPE))
    for _ in range(30):
        start = rng.integers(shape)
        box = Box(tuple(start.tolist()), tuple(rng.integers(start, shape, endpoint=False) + 1))
        values = expected[box.slices[1:]]
        np.testing.assert_array_equal(sparse.read(box).data[0], values)
        np.testing.assert_array_equal(sparse.read_change(box, values < 1), -values[values < 1])


@pytest.mark.parametrize("axis", [1, 2])
def test_mosaic_has_the_coordinates_of_its_boxes(axis):
    shape = 6, 20, 30
    boxes = [Box(start, tuple(np.add(start, (2, 4, 5)))) for start in ((0, 0, 0), (3, 9, 2), (1, 16, 25))]
    image = np.array(
        [(2 * indices + 1) / size - 1 for indices, size in zip(np.indices(shape), shape, strict=True)]
    )
    expected = np.concatenate([image[box.slices] for box in boxes], axis + 1)
    np.testing.assert_allclose(
        np.broadcast_arrays(*compute_coordinates(boxes, axis, shape)), expected, atol=1e-6
    )
