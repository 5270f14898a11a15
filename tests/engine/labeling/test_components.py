import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from brightcli.blocks import ArraySource, Box, Grid, Runtime, collect_blocks, use_runtime
from brightcli.engine.labeling import find_regions

FULL_CONNECTIVITY = np.ones((3, 3, 3))


def create_source(array, valid=None):
    array = np.asarray(array, np.float32)
    shape = (1,) * (4 - array.ndim) + array.shape
    return ArraySource(array.reshape(shape), None if valid is None else valid.reshape(shape))


def create_change_reader(changes):
    return lambda box, flagged: create_source(changes).read(box).data[0][flagged]


def label_mask(flagged, **options):
    return find_regions(create_source(np.where(flagged, 0.001, 0.9)), 0.01, **options)


def read_array(source):
    return collect_blocks(source).data[0]


def use_block_shape(block_shape):
    return mock.patch.object(Grid, "plan", lambda spatial_shape, *_: Grid(spatial_shape, block_shape))


def create_ball(width, spatial_shape):
    shape = [min(width, size) for size in spatial_shape]
    offsets = np.indices(shape) - (np.reshape(shape, (3, 1, 1, 1)) - 1) / 2
    return (offsets**2).sum(axis=0) <= width**2 / 4


def compute_expected_labels(flagged, min_size, min_width):
    """Label with SciPy, which numbers in raster order, then filter the regions and sort them by size."""
    labels, count = ndimage.label(flagged, FULL_CONNECTIVITY)
    sizes = np.bincount(labels.ravel())
    eroded = ndimage.binary_erosion(flagged, create_ball(min_width, flagged.shape)) if min_width else flagged
    kept_labels = [
        label for label in range(1, count + 1) if sizes[label] >= min_size and eroded[labels == label].any()
    ]
    new_labels = np.zeros(count + 1, int)
    new_labels[sorted(kept_labels, key=lambda label: -sizes[label])] = np.arange(1, len(kept_labels) + 1)
    return new_labels[labels]


def test_labels_and_properties_match_hand_computed_values():
    p_values = [[0.01, 0.9, 0.9, 0.9, 0.9], [0.9, 0.9, 0.9, 0.02, 0.03], [0.9, 0.9, 0.05, 0.9, 0.9]]
    changes = [[-4, 9, 9, 9, 9], [9, 9, 9, 5, 2], [9, 9, -1, 9, 9]]
    regions = find_regions(create_source(p_values), 0.05, change=create_change_reader(changes))
    assert read_array(regions.labels)[0].tolist() == [[2, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0, 0, 1, 0, 0]]
    assert (regions.flagged_pixels, regions.brighter_pixels, regions.darker_pixels) == (4, 3, 1)
    properties = regions.measure(slice(None))
    assert properties.pixel_count.tolist() == [3, 1]
    assert properties.centroid == pytest.approx(np.array([[0, 4 / 3, 3], [0, 0, 0]]))
    assert properties.start.tolist() == [[0, 1, 2], [0, 0, 0]]
    assert properties.stop.tolist() == [[1, 3, 5], [1, 1, 1]]
    assert properties.min_p == pytest.approx([0.02, 0.01])
    assert properties.mean_change.tolist() == [2, -4]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    spatial_shape=st.tuples(st.sampled_from([1, 1, 2, 7]), st.integers(1, 30), st.integers(1, 30)),
    block_shape=st.tuples(st.integers(1, 4), st.sampled_from([4, 8, 32]), st.sampled_from([3, 7, 32])),
    flagged_fraction=st.sampled_from([0.03, 0.1, 0.4, 0.7]),
    sigma=st.sampled_from([0, 2]),
    min_size=st.sampled_from([0, 1, 4]),
    min_width=st.sampled_from([0, 0, 2, 3, 4, 5]),
    seed=st.integers(0, 1000),
)
def test_result_matches_scipy_for_any_block_shape(
    spatial_shape, block_shape, flagged_fraction, sigma, min_size, min_width, seed
):
    rng = np.random.default_rng(seed)
    p_values = ndimage.gaussian_filter(rng.random(spatial_shape), sigma).astype(np.float32)
    valid = rng.random(spatial_shape) > 0.01
    changes = rng.normal(size=spatial_shape).astype(np.float32)
    level = float(np.quantile(p_values, flagged_fraction, method="lower"))
    with use_block_shape(block_shape):
        regions = find_regions(
            create_source(p_values, valid),
            level,
            change=create_change_reader(changes),
            min_size=min_size,
            min_width=min_width,
        )
    labels = compute_expected_labels((p_values <= level) & valid, min_size, min_width)
    assert np.array_equal(read_array(regions.labels), labels)
    assert np.array_equal(read_array(regions.mask), (labels > 0) * 255)
    assert regions.count == labels.max()
    change_sums = np.bincount(labels.ravel(), changes.ravel())[labels[labels > 0]]
    assert regions.brighter_pixels == (change_sums > 0).sum()
    assert regions.darker_pixels == (change_sums < 0).sum()
    properties = regions.measure(slice(None))
    for index, slices in enumerate(ndimage.find_objects(labels)):
        in_region = labels == index + 1
        assert properties.pixel_count[index] == in_region.sum()
        assert np.allclose(properties.centroid[index], np.argwhere(in_region).mean(axis=0))
        assert tuple(map(slice, properties.start[index], properties.stop[index], strict=True)) == slices
        assert properties.min_p[index] == p_values[in_region].min()
        assert properties.mean_change[index] == pytest.approx(changes[in_region].mean(dtype=float))
    start = rng.integers(0, spatial_shape)
    box = Box(tuple(start), tuple(rng.integers(start, spatial_shape) + 1))
    assert np.array_equal(regions.labels.read(box).data, labels[None][box.slices])
    assert np.array_equal(regions.measure(slice(1, 3)).centroid, properties.centroid[1:3])


@pytest.mark.parametrize("thread_count", [1, 3])
def test_runs_above_the_memory_limit_use_an_anonymous_temporary_file(thread_count, tmp_path):
    flagged = np.random.default_rng(0).random((1, 150, 8300)) < 0.15
    with (
        use_runtime(Runtime(thread_count=thread_count, temporary_directory=tmp_path)),
        mock.patch.object(tempfile, "TemporaryFile", wraps=tempfile.TemporaryFile) as create_file,
    ):
        regions = label_mask(flagged, max_in_memory_bytes=1000)
        labels = read_array(regions.labels)
    assert create_file.call_args.kwargs["dir"] == str(tmp_path)
    assert not list(tmp_path.iterdir())
    expected_labels, count = ndimage.label(flagged, FULL_CONNECTIVITY)
    assert regions.count == count > 2**16
    assert len(np.unique(labels.astype(np.int64) << 32 | expected_labels)) == count + 1
    assert np.array_equal(np.bincount(labels.ravel())[1:], regions.pixel_counts)


def test_path_through_every_block_is_one_region():
    flagged = np.zeros((99, 99), bool)
    flagged[:, ::2] = flagged[0, 1::4] = flagged[-1, 3::4] = True
    with use_block_shape((1, 16, 16)):
        assert label_mask(flagged).pixel_counts.tolist() == [flagged.sum()]


def test_min_width_drops_thin_regions_and_does_not_erode_the_others():
    y, x = np.indices((80, 80))
    disk_with_line = ((y - 60) ** 2 + (x - 15) ** 2 <= 9) | ((y == 60) & (x > 15) & (x < 30))
    thin_regions = (y < 4) | ((abs(y - x) <= 2) & (y > 10))
    regions = label_mask(disk_with_line | thin_regions, min_width=4.5)
    assert np.array_equal(read_array(regions.mask)[0] > 0, disk_with_line)


@pytest.mark.parametrize("width", [2, 3, 8, 21, 64])
def test_stripe_is_kept_if_min_width_is_at_most_its_width(width):
    flagged = np.zeros((100, 100), bool)
    flagged[10 : 10 + width] = True
    for stripe in (flagged, flagged.T):
        assert label_mask(stripe, min_width=width).count == 1
        assert label_mask(stripe, min_width=width + 1).count == 0


def test_empty_mask_gives_empty_arrays_and_reads_no_change():
    read_change = mock.Mock()
    regions = label_mask(np.zeros((9, 9), bool), change=read_change)
    assert (regions.count, regions.flagged_pixels, regions.brighter_pixels) == (0, 0, 0)
    assert regions.measure(slice(None)).centroid.shape == (0, 3)
    assert not read_array(regions.mask).any()
    assert not read_change.called


def test_labeling_does_not_import_scipy():
    script = (
        "import sys, numpy; from brightcli.blocks import ArraySource;"
        "from brightcli.engine.labeling import find_regions;"
        "find_regions(ArraySource(numpy.zeros((1, 1, 9, 9))), 0.5, min_width=3).measure(slice(None));"
        "sys.exit('scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
