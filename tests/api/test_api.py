"""The Python API against hand-computed cases and against the commands."""

import dataclasses

import numpy as np
import pytest
import tifffile
from scipy.stats import combine_pvalues

import brightcli
from brightcli.cli.app import run
from brightcli.errors import ClippingWarning
from brightcli.reports.serialization import convert_to_json_types
from tests.support.cli import generate_pair, read_report


def test_normalize_recovers_exact_gain_and_offset():
    image = np.arange(12, dtype=np.uint8).reshape(3, 4)
    result = brightcli.normalize(image * 2.5 + 7, image)
    assert (result.coefficients[0].a, result.coefficients[0].b) == pytest.approx((2.5, 7))
    assert result.image == pytest.approx(image * 2.5 + 7)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_channel_axis_is_preserved(axis):
    image = np.stack([generate_pair(seed)[0] for seed in range(3)], axis).astype(float)
    reference = np.stack(
        [gain * channel for gain, channel in enumerate(np.moveaxis(image, axis, 0), 1)], axis
    )
    result = brightcli.normalize(reference, image, channel_axis=axis)
    assert [channel.a for channel in result.coefficients] == pytest.approx([1, 2, 3])
    assert np.allclose(result, reference)


def test_invalid_pixels_stay_invalid():
    reference, image = generate_pair()
    invalid = np.indices(image.shape)[0] < 5
    for partial_image in (np.ma.MaskedArray(image, invalid), np.where(invalid, np.nan, image)):
        result = brightcli.normalize(reference, partial_image)
        assert result.image.dtype == np.uint16
        assert np.array_equal(result.image.mask, invalid)
        assert np.array_equal(np.isnan(brightcli.subtract(reference, result).map), invalid)


def test_frames_and_joint_recover_ground_truth_gains():
    stack = np.stack([generate_pair(seed)[0] * gain for seed, gain in enumerate([1, 0.5, 0.25])])
    frames = brightcli.normalize_frames(stack)
    assert [channel.frame for channel in frames.coefficients] == [0, 1, 2]
    assert [channel.a for channel in frames.coefficients] == pytest.approx([1, 2, 4], rel=0.01)
    joint = brightcli.normalize_joint(list(stack))
    assert [item.coefficients[0].a for item in joint.results] == pytest.approx([0.5, 1, 2], rel=0.01)
    assert joint.latent == pytest.approx(stack[1], abs=40)


def test_clipping_is_counted_and_warned_of():
    image = np.arange(100, dtype=np.uint8).reshape(10, 10)
    with pytest.warns(ClippingWarning, match=r"image: 36% .* uint8; `dtype='float32'`") as caught:
        result = brightcli.normalize(image * 4.0, image, dtype=np.uint8)
    assert result.coefficients[0].clipped == np.count_nonzero(image * 4.0 > 255)
    assert result.warnings == (str(caught[0].message),)
    assert caught[0].filename == __file__


def test_fuse_accepts_arrays_as_arguments_or_list():
    maps = np.random.default_rng(0).uniform(1e-4, 1, (2, 20, 30))
    expected = combine_pvalues(maps, axis=0).pvalue
    for arguments in (maps, [list(maps)]):
        assert brightcli.fuse(*arguments, paper=True).map == pytest.approx(expected, rel=1e-4)


def test_spacing_is_in_array_axis_order():
    values = np.random.default_rng(0).uniform(0.01, 1, (6, 20, 30))
    values[1:3, 4:7, 10:14] = 1e-8
    result = brightcli.threshold(values, level=1e-5, spacing=(3, 1, 0.5), unit="mm")
    assert (result.flagged_volume, result.volume_unit, result.pixel_size) == (36, "mm3", (0.5, 1, 3))
    assert np.array_equal(result.mask, values < 1e-5)
    assert result.regions[0].centroid == {"z": 1.5, "y": 5, "x": 11.5}
    assert result.table["pixels"].tolist() == [24]


def test_map_result_passes_provenance_to_threshold():
    basic = brightcli.fuse(brightcli.subtract(*generate_pair(), paper=True))
    with pytest.raises(brightcli.BrightcliError, match="`level`"):
        brightcli.threshold(basic)
    with pytest.warns(UserWarning, match="uniform whatever changed"):
        assert brightcli.threshold(basic, level=0.01).changed_pixels is None
    assert brightcli.threshold(basic.map, level=0.01).changed_pixels is not None


def test_per_channel_maps_fuse_into_one():
    before, after = (
        np.stack(item, -1) for item in zip(generate_pair(0), generate_pair(1), generate_pair(2), strict=True)
    )
    maps = brightcli.subtract(before, after, channel_axis=-1, per_channel=True)
    assert (maps.map.shape, brightcli.fuse(maps).map.shape) == ((64, 80, 3), (64, 80))
    assert brightcli.detect(before[..., 0], after, channel_axis=-1).mask[22:26, 32:36].all()


def test_results_equal_command_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, after = generate_pair()
    tifffile.imwrite("a.tif", before)
    tifffile.imwrite("b.tif", after)
    p_value_map = brightcli.subtract(before, after, smooth=1)
    fused = brightcli.fuse(p_value_map, window=3)
    for line, output, result in [
        ("normalize a.tif b.tif", "n.tif", brightcli.normalize(before, after)),
        ("subtract a.tif b.tif --smooth 1", "p.tif", p_value_map),
        ("fuse p.tif --window 3", "f.tif", fused),
        (
            "threshold f.tif --pixel-size 2,3mm",
            "t.tif",
            brightcli.threshold(fused, spacing=(3, 2), unit="mm"),
        ),
        ("detect a.tif b.tif", "d.tif", brightcli.detect(before, after)),
    ]:
        assert run([*line.split(), "-o", output, "-q"]) == 0
        pixels, report = np.asarray(result), read_report(output)
        assert np.array_equal(tifffile.imread(output), pixels * 255 if pixels.dtype == bool else pixels)
        for record in report.get("coefficients", ()):
            record["frame"] = 0
        keys = report.keys() & {field.name for field in dataclasses.fields(result)} - {"settings"}
        assert len(keys) >= 3
        assert {key: convert_to_json_types(getattr(result, key)) for key in keys} == {
            key: report[key] for key in keys
        }


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((64, 80, 3), {}, "channel_axis=-1"),
        ((64,), {}, "expected an image"),
        ((64, 80), {"channel_axis": -1}, "expected an image"),
        ((64, 80, 3), {"channel_axis": 3}, "out of range"),
        ((0, 80), {}, "has shape"),
        ((64, 80), {"mask": np.ones((60, 80))}, "60 x 80"),
        ((64, 80), {"min_size": -1}, "`min_size`"),
        ((64, 80), {"bootstrap": "all"}, "bootstrap"),
        ((64, 80), {"spacing": (1, 1, 1)}, "spacing"),
    ],
)
def test_invalid_input_raises_value_error_naming_the_cause(shape, options, cause):
    before, after = np.random.default_rng(0).normal(size=(2, *shape))
    with pytest.raises(ValueError, match=cause):
        brightcli.detect(before, after, **options)


def test_every_exported_name_exists():
    assert all(callable(getattr(brightcli, name)) for name in brightcli.__all__)
    assert not hasattr(brightcli, "missing")
