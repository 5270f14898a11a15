import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brightcli.blocks import ArraySource, Box, collect_blocks
from brightcli.spatial.resampling import ResamplingParameters, resample_source, transform_points

PERSPECTIVE = np.array([[0.9, 0.3, -4.2], [-0.25, 0.95, 9.7], [4e-4, -3e-4, 1]])
RIGID_3D = np.eye(4)
RIGID_3D[:3] = np.column_stack([Rotation.from_rotvec([0.1, -0.05, 0.2]).as_matrix(), [2.3, -1.6, 0.4]])


def apply_distortion(points):
    return points + 3 * np.sin(points[:, ::-1] / 40)


MAPPINGS = [
    pytest.param((1, 70, 300), PERSPECTIVE, id="perspective"),
    pytest.param((1, 70, 300), apply_distortion, id="function"),
    pytest.param((20, 30, 40), RIGID_3D, id="rigid_3d"),
    pytest.param((20, 30, 50), apply_distortion, id="function_3d"),
]


def resample_array(array, shape, mapping, **options):
    source = ArraySource(array.reshape(-1, *(1,) * (array.ndim == 2), *array.shape[-3:]))
    block = collect_blocks(resample_source(source, shape, mapping, **options))
    return np.where(True if block.valid is None else block.valid, block.data, np.nan).squeeze()


def evaluate_waves(points):
    return np.sin(points @ [0.3, 0.2, 0.25][: points.shape[1]])


@pytest.mark.parametrize(("shape", "mapping"), MAPPINGS)
def test_values_match_the_analytic_image(shape, mapping):
    points = np.argwhere(np.ones(shape))[:, ::-1][:, : 2 + (shape[0] > 1)].astype(float)
    mapped = mapping(points) if callable(mapping) else transform_points(mapping, points)
    actual = resample_array(evaluate_waves(points).reshape(shape), shape, mapping).ravel()
    border_distances = np.minimum(mapped, points.max(axis=0) - mapped).min(axis=1)
    errors = np.abs(actual - evaluate_waves(mapped))
    assert errors[border_distances >= 0].max() < 0.08
    assert errors[border_distances >= 1].mean() < 0.012
    assert np.isnan(actual[border_distances < -0.2]).all()


@pytest.mark.parametrize("interpolation", ["cubic", "nearest"])
@pytest.mark.parametrize(
    ("shape", "mapping"),
    [*MAPPINGS, ((1, 70, 300), np.diag([3.4, 1.5, 1])), ((12, 20, 20), np.diag([1, 1, 0.5, 1]))],
)
def test_values_do_not_depend_on_chunk_boundaries(shape, mapping, interpolation):
    rng = np.random.default_rng(0)
    image = rng.normal(size=(2, *shape)).clip(-0.5, 0.5).astype(np.float32)
    image[rng.random(image.shape) < 0.003] = np.nan
    parameters = ResamplingParameters(max_chunk_pixel_count=333)
    expected = resample_array(image, shape, mapping, interpolation=interpolation)
    actual = resample_array(image, shape, mapping, interpolation=interpolation, parameters=parameters)
    assert np.isfinite(expected).any()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("as_function", [False, True])
def test_flip_and_axis_permutation_copy_pixels(as_function):
    image = np.random.default_rng(0).integers(0, 1 << 60, (1, 5, 6, 7))
    matrix = np.array([[0, 0, 1, 0], [-1, 0, 0, 5], [0, 1, 0, 1e-6], [0, 0, 0, 1]])
    mapping = (lambda points: transform_points(matrix, points)) if as_function else matrix
    data, valid = collect_blocks(resample_source(ArraySource(image), (7, 5, 6), mapping))
    assert valid is None
    assert data.dtype == image.dtype
    assert np.array_equal(data[0], image[0].transpose(2, 0, 1)[..., ::-1])


def test_identical_grid_returns_the_source():
    source = ArraySource(np.zeros((1, 1, 8, 9)))
    assert resample_source(source, (1, 8, 9), lambda points: points + 1e-5) is source


def test_planar_matrix_applies_to_every_plane():
    volume = np.random.default_rng(0).normal(size=(3, 40, 50))
    expected = [resample_array(plane, (1, 40, 50), PERSPECTIVE) for plane in volume]
    np.testing.assert_array_equal(resample_array(volume, volume.shape, PERSPECTIVE), expected)


def test_nearest_matches_scipy():
    labels = np.random.default_rng(0).integers(0, 9, (30, 40), np.uint8)
    actual = resample_array(
        labels, (1, 60, 80), np.diag([0.43, 0.43, 1]) + np.eye(3, k=2) * 0.003, interpolation="nearest"
    )
    expected = ndimage.affine_transform(labels, [0.43, 0.43], (1e-9, 0.003), (60, 80), order=0)
    assert np.array_equal(actual, expected)


def test_finer_source_is_averaged_over_each_target_pixel():
    image = np.random.default_rng(0).normal(size=(60, 90))
    actual = resample_array(image, (1, 20, 30), np.array([[3, 0, 1], [0, 3, 1], [0, 0, 1]]))
    np.testing.assert_allclose(actual, image.reshape(20, 3, 30, 3).mean(axis=(1, 3)), atol=1e-6)


@pytest.mark.parametrize("scale", [1.9, 2.5, 7.3])
def test_checkerboard_does_not_alias(scale):
    checkerboard = np.indices((200, 200)).sum(axis=0) % 2 * 2.0 - 1
    actual = resample_array(checkerboard, (1, 20, 20), np.diag([scale, scale, 1]))
    assert np.nanstd(actual) < 0.3


def test_coarser_source_covers_the_whole_extent():
    matrix = np.array([[0.5, 0, -0.25], [0, 0.5, -0.25], [0, 0, 1]])
    assert (resample_array(np.full((9, 9), 0.1), (1, 18, 18), matrix) == 0.1).all()


def test_invalid_pixel_invalidates_only_the_pixels_that_depend_on_it():
    image = np.ones((12, 12))
    image[5, 6] = np.nan
    actual = resample_array(image, (1, 12, 11), np.array([[1, 0, 0.5], [0, 1, 0], [0, 0, 1]]))
    assert np.argwhere(actual != 1).tolist() == [[5, 4], [5, 5], [5, 6], [5, 7]]


@pytest.mark.parametrize(("dtype", "limit"), [(np.uint8, 255), (np.uint16, 4095), (np.float32, 1)])
def test_clipped_values_stay_within_their_limits(dtype, limit):
    image = np.zeros((60, 60), dtype)
    image[20:40, 20:40] = limit
    actual = resample_array(image, (1, 60, 60), PERSPECTIVE)
    assert (np.nanmin(actual), np.nanmax(actual)) == (0, limit)
    assert (actual == limit).sum() > 300


def test_discontinuous_and_undefined_points_are_invalid():
    def wrap_points(points):
        return np.where(points[:, 1:] > 5, np.inf, (points + np.array([500, 0])) % 1000)

    ramp = np.tile(np.arange(1000.0), (8, 1))
    actual = resample_array(ramp, (1, 8, 1000), wrap_points)
    assert np.isnan(actual[6:]).all()
    assert np.isfinite(actual[:6]).mean() > 0.98
    assert np.nanmax(np.abs(actual - np.roll(ramp, 500, axis=1))) < 0.01


@pytest.mark.parametrize("matrix", [[[0.7, 0.7, 0], [0.7, -0.7, 0], [0, 0, 1]], np.diag([40, 40, 1])])
def test_reads_are_bounded(matrix):
    class RecordingSource(ArraySource):
        def read(self, box):
            sizes.append(box.size)
            return super().read(box)

    sizes = []
    source = RecordingSource(np.broadcast_to(np.uint8(3), (1, 1, 6000, 6000)))
    block = resample_source(source, (1, 16, 8000), np.array(matrix)).read(Box.from_shape((1, 16, 8000)))
    assert (block.data[block.valid] == 3).all()
    assert 0 < max(sizes) <= 1 << 20


def test_clipped_values_stay_within_their_limits_between_planes():
    volume = np.array([0, 0, 0.98, 1, 1, 1, 0.5, 0]).reshape(8, 1, 1)
    matrix = np.eye(4)
    matrix[2, 3] = 0.4
    actual = resample_array(volume, volume.shape, matrix)
    assert (np.nanmin(actual), np.nanmax(actual)) == (0, 1)
