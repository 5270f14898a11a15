"""The conversion of results to JSON, and the array operations of a map."""

import numpy as np
import pytest
import tifffile

import brightcli as api
from tests.support.cli import generate_pair, parse_strict_json

FILE_KEYS = {"name", "inputs", "output", "outputs", "fingerprint"}


def test_json_equals_the_report_of_the_command(brightcli):
    before, after = generate_pair()
    tifffile.imwrite("s.tif", np.stack([before, after]), imagej=True, metadata={"axes": "TYX"})
    p_values = api.subtract(before, after, min_change=2)
    for line, result in [
        ("subtract a.tif b.tif --min-change 2 -o p.tif", p_values),
        ("fuse p.tif --in-plane -o f.tif", api.fuse(p_values, in_plane=True)),
        ("threshold p.tif --level 0.01 --level 0.1", api.threshold(p_values, level=np.array([0.01, 0.1]))),
        ("detect a.tif b.tif --pixel-size 2mm -o d.tif", api.detect(before, after, spacing=2, unit="mm")),
        ("normalize a.tif b.tif --method robust -o n.tif", api.normalize(before, after, method="robust")),
        ("normalize --per-frame s.tif -o t.tif", api.normalize_frames([before, after])),
    ]:
        report, document = parse_strict_json(brightcli(f"{line} --json").out), result.to_dict()
        assert parse_strict_json(result.to_json()) == document
        assert document.pop("settings").items() <= report.pop("settings").items()
        assert document == {key: value for key, value in report.items() if key not in FILE_KEYS}


def test_joint_json_identifies_images_by_index():
    images = [generate_pair(seed)[0] * gain for seed, gain in enumerate([1, 0.5, 0.25])]
    records = parse_strict_json(api.normalize_joint(images).to_json())["coefficients"]
    assert {record["image"]: record["a"] for record in records} == pytest.approx({0: 0.5, 1: 1, 2: 2}, 0.01)


@pytest.mark.parametrize(
    "operation",
    [
        lambda values: values < 0.01,
        lambda values: values == values,
        lambda values: 1 - values * values,
        lambda values: -np.log10(values),
        lambda values: np.ones(80) > values,
        lambda values: values[values > 0.5],
        lambda values: values[3, 10:20],
        np.max,
        len,
    ],
)
def test_operation_on_map_result_equals_that_on_its_array(operation):
    result = api.subtract(*generate_pair())
    assert type(operation(result)) is type(operation(result.map))
    assert np.array_equal(operation(result), operation(result.map))


@pytest.mark.parametrize("level", [[], [0.01, 0], [[0.01]]])
def test_invalid_levels_are_rejected(level):
    with pytest.raises(api.BrightcliError, match="level"):
        api.threshold(np.full((9, 9), 0.5), level=level)
