"""The Python equivalents of `--apply`, `--difference` and `--local`."""

import numpy as np
import pytest

from brightcli import BrightcliError, apply_coefficients, normalize, normalize_frames, normalize_joint
from tests.support.scenes import generate_scene

SCENE = generate_scene(np.random.default_rng(0), 64, 3)


def test_coefficients_apply_from_a_result_a_dictionary_or_a_file(tmp_path):
    result = normalize(SCENE.astype("u2"), SCENE / [[[2]], [[3]], [[4]]], channel_axis=0)
    path = tmp_path / "report.json"
    path.write_text(result.to_json())
    for coefficients in (result, result.to_dict(), path, str(path)):
        applied = apply_coefficients(coefficients, np.full((2, 2, 3), 100.0), channel_axis=-1)
        assert applied.image.dtype == "u2"
        assert applied.image[0, 0] == pytest.approx([200, 300, 400], abs=1)


def test_coefficients_of_a_series_a_set_and_a_mosaic_reproduce_their_results():
    frames = np.multiply.outer([1, 0.5, 0.25], SCENE[0])
    series, joint = normalize_frames(frames), normalize_joint(frames)
    assert np.array_equal(apply_coefficients(series, frames), series)
    assert np.array_equal(apply_coefficients(joint, frames[2], name=2), joint.results[2])
    with pytest.raises(BrightcliError, match="expected 3 frames"):
        apply_coefficients(series, frames[0])
    mosaic = SCENE[0] * np.tile([[1, 2], [2, 3]], (32, 32))
    result = normalize(SCENE[0], mosaic, bayer_pattern="RGGB")
    assert np.allclose(apply_coefficients(result, mosaic), SCENE[0])


def test_local_result_has_a_difference_and_cannot_be_applied():
    image = SCENE[0] + 10 * np.arange(64)
    result = normalize(SCENE[0], image, local=16, difference=True)
    assert np.allclose(result.difference, result.image - SCENE[0], atol=1e-4)
    assert result.difference.std() < 3
    with pytest.raises(BrightcliError, match="`local` vary with position"):
        apply_coefficients(result, image)


def test_frames_in_a_list_keep_their_masks():
    invalid = np.indices((64, 64))[0] < 8
    frames = [SCENE[0], np.ma.MaskedArray(np.where(invalid, 1e5, SCENE[0] / 2), invalid)]
    result = normalize_frames(frames, method="ols")
    assert (result.coefficients[1].a, result.coefficients[1].pixels) == (pytest.approx(2), 56 * 64)
    for image in (result.image, apply_coefficients(result, frames).image):
        assert np.array_equal(image.mask, [np.zeros_like(invalid), invalid])


@pytest.mark.parametrize(
    ("call", "expected_text"),
    [
        (lambda: normalize("a.tif", SCENE[0]), "got the path 'a.tif'"),
        (lambda: normalize_frames(["a.tif", "b.tif"]), "expected several frames"),
        (lambda: normalize(SCENE[0], SCENE[1], dtype="word"), "dtype must be one of .* got 'word'"),
        (lambda: normalize_frames([SCENE[0], SCENE[1, 1:]]), r"frame 1 has shape \(63, 64\)"),
        (lambda: apply_coefficients(normalize_joint([SCENE[0], SCENE[0] / 2]), SCENE[0]), "with `name`"),
    ],
)
def test_invalid_argument_raises_an_error_with_its_cause(call, expected_text):
    with pytest.raises(BrightcliError, match=expected_text):
        call()
