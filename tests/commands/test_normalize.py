import csv
import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from astropy.io import fits
from PIL import Image

from brightcli.blocks import collect_blocks
from brightcli.cli.app import run
from brightcli.reports import figures, stored_fits
from brightcli.reports.figures import applied
from tests.support.scenes import generate_changed_pair, generate_scene

TRUTH = generate_scene(np.random.default_rng(0), 64)[0]
GDAL_NODATA = 42113


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiff("ref.tif", 2 * np.rint(TRUTH) + 100)
    save_tiff("img.tif", TRUTH)


def save_tiff(name, values, dtype="u2", **options):
    Path(name).parent.mkdir(exist_ok=True)
    tifffile.imwrite(name, np.rint(values).astype(dtype), **{"photometric": "minisblack", **options})


def run_normalize(line, report="out.tif.json"):
    assert run(["normalize", *line.split()]) == 0
    return json.loads(Path(report).read_text())


def get_column(report, key):
    return [record[key] for record in report["coefficients"]]


def test_pair_recovers_exact_gain_and_offset(capsys):
    report = run_normalize("ref.tif img.tif -o out.tif")
    assert np.array_equal(tifffile.imread("out.tif"), tifffile.imread("ref.tif"))
    (record,) = report["coefficients"]
    assert record.pop("rmse_before") == pytest.approx(np.sqrt(np.mean((np.rint(TRUTH) + 100) ** 2)))
    expected = {
        "channel": 0,
        "a": 2,
        "b": 100,
        "r2": 1,
        "rmse_after": 0,
        "pixels": 4096,
        "excluded": 0,
        "clipped": 0,
    }
    assert record == pytest.approx(expected, abs=1e-9)
    assert (report["settings"]["method"], report["settings"]["dtype"]) == ("ols", "uint16")
    assert "2 * image + 100" in capsys.readouterr().out


def test_dtype_defaults_to_reference_and_clipped_values_are_counted():
    save_tiff("small.tif", TRUTH / 8, "u1")
    run_normalize("ref.tif small.tif -o out.tif")
    assert tifffile.imread("out.tif").dtype == "u2"
    report = run_normalize("ref.tif img.tif -o out.tif --dtype uint8")
    assert get_column(report, "clipped") == [4096]
    assert "--dtype float32" in report["warnings"][0]


def test_mask_limits_only_the_fit_and_nodata_is_preserved():
    image = np.rint(TRUTH)
    image[:4], image[10, 10] = 0, 1
    save_tiff("img.tif", image, extratags=[(GDAL_NODATA, "s", 0, "0")])
    save_tiff("ref.tif", np.where(np.arange(64) < 32, 7, np.rint(TRUTH) - 100))
    save_tiff("mask.tif", np.broadcast_to(np.arange(64) >= 32, (64, 64)), "u1")
    report = run_normalize("ref.tif img.tif -o out.tif --mask mask.tif")
    assert (get_column(report, "pixels"), get_column(report, "clipped")) == ([60 * 32], [1])
    assert np.array_equal(tifffile.imread("out.tif"), np.where(image == 0, 0, (image - 100).clip(1)))


@pytest.mark.parametrize(
    "option", ["--weights w.tif", "--weights reference", "--ignore-below 900 --ignore-above 1100"]
)
def test_weighted_fit_matches_polyfit(option):
    rng = np.random.default_rng(1)
    save_tiff("ref.tif", TRUTH + rng.normal(0, 50, TRUTH.shape))
    save_tiff("w.tif", rng.integers(0, 9, TRUTH.shape))
    y, x, w = (tifffile.imread(name).ravel().astype(float) for name in ("ref.tif", "img.tif", "w.tif"))
    weights = w if "w.tif" in option else y if "reference" in option else 1.0 * (abs(y - 1000) <= 100)
    report = run_normalize(f"ref.tif img.tif -o out.tif --paper {option}")
    assert get_column(report, "a") + get_column(report, "b") == pytest.approx(
        np.polyfit(x, y, 1, w=weights**0.5), rel=1e-9
    )


def test_irmad_reports_convergence():
    reference, image, gains = generate_changed_pair(np.random.default_rng(2), 0.2, "cloud", 3, 128)
    for name, bands in (("ref.tif", reference), ("img.tif", image)):
        save_tiff(name, bands.clip(0), photometric="rgb", planarconfig="separate")
    report = run_normalize("ref.tif img.tif -o out.tif --method irmad")
    assert get_column(report, "a") == pytest.approx(gains, rel=0.01)
    (convergence,) = report["convergence"]
    assert (convergence["converged"], len(convergence["correlations"])) == (True, 3)
    assert get_column(report, "pixels") == [convergence["trusted_pixels"]] * 3


@pytest.mark.parametrize("axes", ["TYX", "ZYX"])
def test_per_frame_recovers_gains_and_apply_reproduces_output(axes):
    stack = [np.roll(TRUTH, 7 * index, axis=0) * 0.8**index for index in range(5)]
    save_tiff("stack.tif", stack, imagej=True, metadata={"axes": axes})
    save_tiff("mask.tif", np.broadcast_to(np.arange(64) < 50, (64, 64)), "u1")
    report = run_normalize("--per-frame stack.tif -o out.tif --reference-frame 1 --mask mask.tif")
    assert (get_column(report, "frame"), get_column(report, "pixels")) == ([0, 1, 2, 3, 4], [3200] * 5)
    assert get_column(report, "a") == pytest.approx(0.8 ** (1 - np.arange(5)), rel=0.04)
    result = tifffile.imread("out.tif")
    assert result.std(axis=(1, 2)) == pytest.approx([160] * 5, rel=0.04)
    run_normalize("--apply out.tif.json stack.tif -o again.tif")
    assert np.array_equal(tifffile.imread("again.tif"), result)


def test_single_frame_reference_applies_to_each_time_point():
    save_tiff("stack.tif", [TRUTH, TRUTH * 2], imagej=True, metadata={"axes": "TYX"})
    assert get_column(run_normalize("ref.tif stack.tif -o out.tif"), "a") == pytest.approx([2, 1], rel=1e-4)


def test_apply_uses_the_stored_dtype():
    run_normalize("ref.tif img.tif -o out.tif")
    save_tiff("other.tif", [[0, 1, 200]], "u1")
    report = run_normalize("--apply out.tif.json other.tif -o again.tif", "again.tif.json")
    assert tifffile.imread("again.tif").tolist() == [[100, 102, 500]]
    assert get_column(report, "r2") == [None]


def save_image_set(count=5, noisy_index=1):
    rng = np.random.default_rng(3)
    images = [
        (1 + index / count) * (TRUTH + rng.normal(0, 100 if index == noisy_index else 5, TRUTH.shape))
        for index in range(count)
    ]
    for index, image in enumerate(images):
        save_tiff(f"set/{index}.tif", image)
    return images


def test_joint_recovers_gains_and_apply_reproduces_output():
    save_image_set()
    report = run_normalize("--joint set -o out --latent latent.tif", "out/joint.json")
    assert get_column(report, "a") == pytest.approx(1.4 / (1 + np.arange(5) / 5), rel=0.02)
    assert report["outliers"] == ["set/1.tif"]
    assert np.std(tifffile.imread("latent.tif") / 1.4 - TRUTH) < 3
    assert np.std(tifffile.imread("out/4.tif") / 1.4 - TRUTH) == pytest.approx(5, rel=0.1)
    run_normalize("--apply out/joint.json set/4.tif -o out.tif")
    assert np.array_equal(tifffile.imread("out.tif"), tifffile.imread("out/4.tif"))


def test_joint_accepts_time_points_and_a_mask_directory():
    images = save_image_set(noisy_index=None)
    save_tiff("stack.tif", images, imagej=True, metadata={"axes": "TYX"})
    report = run_normalize("--joint stack.tif -o one --latent latent.tif", "one/joint.json")
    assert get_column(report, "a") == pytest.approx(1.4 / (1 + np.arange(5) / 5), rel=0.005)
    for index in range(5):
        save_tiff(f"masks/{index}.tif", np.broadcast_to(np.arange(64) >= index, (64, 64)), "u1")
    report = run_normalize("--joint set -o two --mask masks", "two/joint.json")
    assert get_column(report, "pixels") == [64 * (64 - index) for index in range(5)]


def test_joint_needs_few_open_files_and_no_scipy():
    save_image_set(100)
    code = (
        "import sys; from brightcli.cli.app import run\n"
        "for line in sys.argv[1:]: assert run(['normalize', *line.split()]) == 0\n"
        "assert 'scipy' not in sys.modules"
    )
    lines = [f"ref.tif img.tif -o out.tif --method {method}" for method in ("irmad", "robust")]
    subprocess.run(
        [sys.executable, "-c", code, "--joint set -o out --latent latent.tif", *lines],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48)),
        check=True,
    )
    assert len(list(Path("out").glob("*.tif"))) == 100


@pytest.mark.parametrize(
    ("line", "expected_gain"),
    [
        ("ref.tif img.tif -o new.tif", 2),
        ("--per-frame stack.tif -o new.tif", 4),
        ("--joint ref.tif img.tif -o new", 2),
        ("--apply out.tif.json img.tif -o new.tif", 2),
    ],
)
def test_figure_shows_the_most_changed_image_and_its_result(line, expected_gain, monkeypatch):
    gains = []

    def record_gain(module, function_name, image_index):
        draw_figure = getattr(module, function_name)

        def draw_and_record(*arguments):
            image, result = (
                collect_blocks(source).data for source in arguments[image_index : image_index + 2]
            )
            gains.append(np.polyfit(image.ravel(), result.ravel(), 1)[0])
            draw_figure(*arguments)

        monkeypatch.setattr(module, function_name, draw_and_record)

    record_gain(figures, "draw_normalization", 2)
    record_gain(applied, "draw_applied_fit", 1)
    save_tiff("stack.tif", [TRUTH, TRUTH / 4])
    run_normalize("ref.tif img.tif -o out.tif")
    run_normalize(f"{line} --figure figure.png")
    assert gains == [pytest.approx(expected_gain, rel=0.01)]
    with Image.open("figure.png") as figure:
        assert figure.format == "PNG"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ref.tif", "needs IMAGE"),
        ("ref.tif constant.tif", "constant.tif: the image is constant"),
        ("ref.tif tiny.tif", "shapes differ"),
        ("ref.tif img.tif --mask constant.tif", "no valid pixel"),
        ("ref.tif img.tif --latent l.tif", "needs --joint"),
        ("ref.tif img.tif --reference-frame 1", "needs --per-frame"),
        ("--per-frame img.tif", "requires a stack"),
        ("--per-frame --joint img.tif", "choose one"),
        ("--apply ref.tif img.tif", "not a normalize report"),
        ("--apply null.json img.tif", "not a normalize report"),
        ("--apply missing.json img.tif", "missing.json"),
        ("--apply two.json img.tif", "the fit has 2"),
        ("--apply two.json img.tif --method robust", "fits nothing"),
        ("--apply two.json img.tif --difference d.tif", "has no reference"),
        ("ref.tif img.tif --fail-r2 2", "between 0 and 1"),
    ],
)
def test_invalid_input_exits_2_and_writes_no_file(line, message, capsys):
    save_tiff("constant.tif", 0 * TRUTH)
    save_tiff("tiny.tif", TRUTH[:8])
    Path("null.json").write_text('{"coefficients": [{"channel": 0, "a": null, "b": 0}]}')
    Path("two.json").write_text(
        json.dumps({"coefficients": [{"channel": index, "a": 1, "b": 0} for index in (0, 1)]})
    )
    original_paths = set(Path().iterdir())
    assert run(["normalize", *line.split(), "-o", "out.tif"]) == 2
    assert message in capsys.readouterr().err
    assert set(Path().iterdir()) == original_paths


def test_unrelated_image_fails_only_its_own_item(capsys):
    save_tiff("set/good.tif", TRUTH)
    save_tiff("set/dark.tif", np.random.default_rng(0).poisson(40, TRUTH.shape))
    assert run(["normalize", "ref.tif", "set", "-o", "out", "-j", "1"]) == 2
    assert "dark.tif: no gain relates" in capsys.readouterr().err
    assert [path.name for path in Path("out").glob("*.tif")] == ["good.tif"]


@pytest.mark.parametrize("line", ["ref.tif set/1.tif -o out.tif", "--joint set -o out"])
@pytest.mark.parametrize(("min_r2", "expected_status"), [(0.5, 0), (0.95, 1)])
def test_fail_r2_sets_exit_status_and_stamp(line, min_r2, expected_status, capsys):
    save_image_set()
    status = run(["normalize", *line.split(), "--fail-r2", str(min_r2), "--stamp", "ok", "--json"])
    assert (status, Path("ok").exists()) == (expected_status, not expected_status)
    assert json.loads(capsys.readouterr().out)["passed"] == (not expected_status)


def test_joint_summary_has_a_row_and_a_gate_for_each_image():
    save_image_set()
    assert run(["normalize", "--joint", "set", "-o", "out", "--summary", "s.csv", "--fail-r2", "0.95"]) == 1
    rows = list(csv.DictReader(Path("s.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [float(row["a"]) for row in rows] == pytest.approx(1.4 / (1 + np.arange(5) / 5), rel=0.02)
    assert [row["passed"].lower() for row in rows] == ["true", "false", "true", "true", "true"]


@pytest.mark.parametrize("axes", ["TYX", "ZYX"])
def test_per_frame_reports_reference_and_blank_frames_and_writes_differences(axes, capsys):
    changed = TRUTH / 2
    changed[5, 7] += 20
    save_tiff("stack.tif", [0 * TRUTH, TRUTH, changed], imagej=True, metadata={"axes": axes})
    report = run_normalize("--per-frame stack.tif -o out.tif --difference d.tif")
    assert (report["settings"]["reference_frame"], report["blank_frames"]) == (1, [0])
    assert "frame 0 is blank" in capsys.readouterr().err
    result, difference = tifffile.imread("out.tif"), tifffile.imread("d.tif")
    assert not result[0].any()
    assert np.abs(difference - (result - np.rint(TRUTH))).max() <= 0.501
    assert difference[2, 5, 7] == pytest.approx(40, abs=2)
    assert run(["normalize", "--per-frame", "stack.tif", "-o", "out.tif", "--fail-r2", "0.5"]) == 1


def test_difference_is_invalid_where_either_input_is():
    reference = 2 * np.rint(TRUTH)
    reference[0], reference[9, 9] = np.nan, reference[9, 9] - 50
    save_tiff("ref.tif", reference, "f4")
    run_normalize("ref.tif img.tif -o out.tif --method robust --difference d.tif")
    difference = tifffile.imread("d.tif")
    assert difference.dtype == "f4"
    np.testing.assert_allclose(difference, 2 * np.rint(TRUTH) - reference, atol=1e-3)


def test_joint_difference_is_relative_to_the_latent_image():
    save_image_set()
    run_normalize("--joint set -o out --latent l.tif --difference d/{name}.tif", "out/joint.json")
    expected = tifffile.imread("out/3.tif") - tifffile.imread("l.tif")
    assert np.abs(tifffile.imread("d/3.tif") - expected).max() <= 0.501


def test_local_report_describes_the_local_fit_and_cannot_be_applied(capsys):
    save_tiff("img.tif", TRUTH + 10 * np.arange(64))
    report = run_normalize("ref.tif img.tif -o out.tif --local 16 --dtype float32")
    error = tifffile.imread("out.tif") - tifffile.imread("ref.tif")
    assert get_column(report, "rmse_after") == pytest.approx([np.sqrt(np.mean(error**2))], rel=0.01)
    assert error.std() < 5
    assert run(["normalize", "--apply", "out.tif.json", "img.tif", "-o", "again.tif"]) == 2
    assert "--local vary with position" in capsys.readouterr().err


def save_mosaic(name, pattern, color_gains, unit):
    tile = np.reshape([color_gains["RGB".index(color)] for color in pattern], (2, 2))
    header = fits.Header({"BAYERPAT": pattern, "ROWORDER": "TOP-DOWN", "BUNIT": unit})
    fits.writeto(name, (TRUTH * np.tile(tile, (32, 32))).astype("f4"), header, overwrite=True)


def test_bayer_mosaic_is_fitted_by_color_in_each_mode(capsys):
    save_mosaic("a.fits", "GRBG", (1, 2, 1), "adu")
    save_mosaic("b.fits", "GRBG", (0.5, 2, 4), "electron")
    report = run_normalize("a.fits b.fits -o out.fits --figure figure.png", "out.fits.json")
    assert get_column(report, "a") == pytest.approx([2, 1, 0.25], rel=1e-5)
    assert get_column(report, "channel_name") == ["red", "green", "blue"]
    assert fits.getheader("out.fits")["BUNIT"] == "adu"
    run_normalize("--apply out.fits.json b.fits -o again.fits", "again.fits.json")
    run_normalize("a.fits b.fits -o local.fits --local 30", "local.fits.json")
    for name in ("out.fits", "again.fits", "local.fits"):
        np.testing.assert_allclose(fits.getdata(name), fits.getdata("a.fits"), rtol=1e-4)
    run_normalize("--joint a.fits b.fits -o set --latent l.fits", "set/joint.json")
    for name in ("set/a.fits", "set/b.fits"):
        np.testing.assert_allclose(fits.getdata(name), fits.getdata("l.fits"), rtol=1e-4)
    assert len(run_normalize("a.fits b.fits -o out.tif --paper")["coefficients"]) == 1
    save_mosaic("b.fits", "RGGB", (1, 2, 1), "adu")
    assert run(["normalize", "a.fits", "b.fits", "-o", "out.fits"]) == 2
    assert "Bayer pattern is" in capsys.readouterr().err


def save_bands(path, names, gain=1, scales=None):
    """Write the named bands of one scene with GDAL, and return them."""
    scenes = dict(
        zip(("red", "green", "blue", "nir"), generate_scene(np.random.default_rng(4), 64, 4), strict=True)
    )
    bands = np.array([gain * len(name) * scenes[name] for name in names], "f4")
    profile = {"count": len(names), "height": 64, "width": 64, "dtype": "float32", "crs": "EPSG:32633"}
    with rasterio.open(path, "w", transform=rasterio.Affine(10, 0, 0, 0, -10, 640), **profile) as dataset:
        dataset.write(bands)
        dataset.descriptions, dataset.scales = names, scales or [1] * len(names)
    return bands


def test_bands_and_their_scales_are_matched_by_name(capsys):
    red, green, blue = save_bands("a.tif", ["red", "green", "blue"], scales=[0.1, 0.2, 0.3])
    save_bands("b.tif", ["blue", "red", "green"], gain=2)
    save_bands("c.tif", ["green", "red"], gain=2)
    run_normalize("a.tif b.tif -o out.tif")
    run_normalize("--joint a.tif b.tif -o set", "set/joint.json")
    run_normalize("--apply out.tif.json c.tif -o again.tif", "again.tif.json")
    for path, expected in (("out.tif", [blue, red, green]), ("set/b.tif", 2 * np.array([blue, red, green]))):
        with rasterio.open(path) as output:
            assert (output.descriptions, output.scales) == (("blue", "red", "green"), (0.3, 0.1, 0.2))
            np.testing.assert_allclose(output.read(), expected, rtol=1e-4)
    with rasterio.open("again.tif") as output:
        np.testing.assert_allclose(output.read(), [green, red], rtol=1e-4)
    save_bands("b.tif", ["nir", "red", "green"])
    assert run(["normalize", "a.tif", "b.tif", "-o", "out.tif"]) == 2
    assert "neither by name nor by position" in capsys.readouterr().err


def test_apply_parses_a_joint_report_once_unless_it_changes(monkeypatch):
    save_image_set()
    run_normalize("--joint set -o out", "out/joint.json")
    read_paths, read_json = [], stored_fits.read_json
    monkeypatch.setattr(stored_fits, "read_json", lambda path: read_paths.append(path) or read_json(path))
    for index in range(5):
        run_normalize(f"--apply out/joint.json set/{index}.tif -o out.tif")
        assert np.array_equal(tifffile.imread("out.tif"), tifffile.imread(f"out/{index}.tif"))
    assert len(read_paths) == 1
    Path("out/joint.json").write_text('{"coefficients": [{"channel": 0, "a": 3, "b": 0}]}')
    assert get_column(run_normalize("--apply out/joint.json set/0.tif -o out.tif"), "a") == [3]
