"""Images that span files: one file per band, and DICOM series."""

import json
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import rasterio
from pydicom import uid
from rasterio import Affine

from brightcli import formats
from brightcli.errors import BrightcliError
from tests.support.cli import create_in_process_runner, generate_pair
from tests.support.formats import generate_noise, read_frames, save_geotiff, write_image

VOLUME = generate_noise((5, 12, 16), "uint16") // 16
DIRECTIONS = np.array([[0.8, 0.6, 0], [0, 0, -1]])
SLICE_STEP = 3 * np.cross(*DIRECTIONS)


@pytest.fixture
def run_command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return create_in_process_runner(capfd)


def save_band_pair():
    """Write before/ and after/ with the bands B2 and B3, and return the name of each image."""
    for band in (2, 3):
        for directory, data in zip(("before", "after"), generate_pair(band), strict=True):
            Path(directory).mkdir(exist_ok=True)
            save_geotiff(Path(f"{directory}/B{band}.tif"), data[None])
    return "before/B2.tif,before/B3.tif", "after/B2.tif,after/B3.tif"


def test_bands_are_stacked_on_the_finest_grid(tmp_path):
    rows, columns = np.indices((40, 60))
    fine = (1000 + 40 * rows + 20 * columns).astype(np.uint16)[None]
    coarse = fine.reshape(1, 20, 2, 30, 2).mean(axis=(2, 4)).astype(np.uint16)
    coarse_path = save_geotiff(tmp_path / "s_B11_x.tif", coarse, transform=Affine(60, 0, 5e5, 0, -60, 4e6))
    fine_path = save_geotiff(tmp_path / "s_B2_x.tif", fine, nodata=1000)
    name = f"{coarse_path},{fine_path}"
    data, valid = (array[0, :, 0] for array in read_frames(name))
    np.testing.assert_allclose(data[0, 4:-4, 4:-4], fine[0, 4:-4, 4:-4], atol=7)
    np.testing.assert_array_equal(valid, [np.ones((40, 60)), fine[0] != 1000])
    with rasterio.open(write_image(tmp_path / "stack.tif", name)) as output, rasterio.open(fine_path) as band:
        assert (output.transform, output.descriptions) == (band.transform, ("B11", "B2"))
        np.testing.assert_array_equal(output.read(2, masked=True), band.read(1, masked=True))


def test_existing_name_with_a_comma_is_not_split(tmp_path):
    path = save_geotiff(tmp_path / "a.tif,b.tif", generate_noise((1, 8, 8)))
    assert formats.split_band_list(path) == [path]
    assert formats.split_band_list("x,y/a.fits[SCI,2],b.tif") == [Path("x,y/a.fits[SCI,2]"), Path("b.tif")]


def test_missing_or_disjoint_band_is_named(tmp_path):
    first = save_geotiff(tmp_path / "a.tif", generate_noise((1, 8, 8)))
    second = save_geotiff(tmp_path / "b.tif", generate_noise((1, 8, 8)), crs="EPSG:32634")
    with pytest.raises(BrightcliError, match=r"b\.tif do not overlap"):
        formats.open_image(f"{first},{second}")
    with pytest.raises(BrightcliError, match="no such file") as error:
        formats.open_image(f"{first},missing.tif")
    assert error.value.subject == "missing.tif"


def test_every_band_is_protected_and_fingerprinted(run_command):
    before, after = save_band_pair()
    assert "would replace the input" in run_command(f"detect {before} {after} -o after/B3.tif").err
    command, output_path = f"detect {before} {after} -o out/ --update", Path("out/after.tif")
    assert run_command(command).status == 0
    assert read_frames(output_path)[0][0, 0, 0, 21:27, 31:37].all()
    state = output_path.stat().st_mtime_ns
    assert (run_command(command).status, output_path.stat().st_mtime_ns) == (0, state)
    save_geotiff(Path("after/B3.tif"), generate_pair(7)[1][None])
    assert run_command(command).status == 0
    assert output_path.stat().st_mtime_ns != state


def test_manifest_resolves_every_band(run_command, monkeypatch):
    Path("pairs.csv").write_text('before,after\n"{}","{}"\n'.format(*save_band_pair()))
    monkeypatch.chdir("before")
    assert run_command("detect --pairs ../pairs.csv -o out").status == 0
    assert Path("out/after.tif").is_file()


def save_series(directory, volume=VOLUME, slice_step=SLICE_STEP, syntax=uid.ExplicitVRLittleEndian, **fields):
    """Write one file per slice, with names that have no suffix and are not in order; return their paths."""
    directory.mkdir(parents=True)
    paths = [directory / f"IM{index}" for index in np.random.default_rng(0).permutation(len(volume))]
    for index, (path, pixels) in enumerate(zip(paths, volume, strict=True)):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.SeriesInstanceUID, dataset.PatientName = (
            uid.MRImageStorage,
            "1.2",
            "Doe^Jo",
        )
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
        dataset.ImageOrientationPatient, dataset.PixelSpacing = DIRECTIONS.ravel().tolist(), [2, 0.5]
        dataset.ImagePositionPatient = np.round([10, 20, 30] + index * slice_step, 4).tolist()
        dataset.update(fields)
        dataset.file_meta.TransferSyntaxUID = syntax
        if syntax.is_compressed:
            dataset.PixelData = pydicom.encaps.encapsulate([encode_frame(pixels, syntax)])
        dataset.save_as(path, enforce_file_format=True)
    return paths


def encode_frame(pixels, syntax):
    if syntax == uid.JPEGLosslessSV1:
        return imagecodecs.jpeg8_encode(pixels.view(np.uint16), lossless=True, bitspersample=16)
    if syntax == uid.JPEGLSLossless:
        return imagecodecs.jpegls_encode(pixels.view(np.uint16))
    return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k")


@pytest.mark.parametrize("tilt", [0, 0.7])
def test_series_is_written_as_nifti_with_its_affine_and_no_patient_fields(tmp_path, tilt):
    slice_step = SLICE_STEP + tilt * DIRECTIONS[1]
    save_series(tmp_path / "series", slice_step=slice_step, RescaleSlope=2, RescaleIntercept=-1024)
    path = write_image(tmp_path / "a.nii", tmp_path / "series")
    output = nibabel.load(path)
    np.testing.assert_array_equal(output.get_fdata().T, VOLUME * 2.0 - 1024)
    patient_position = [10, 20, 30] + 7 * 0.5 * DIRECTIONS[0] + 3 * 2 * DIRECTIONS[1] + 4 * slice_step
    assert (output.affine @ [7, 3, 4, 1])[:3] == pytest.approx(patient_position * [-1, -1, 1], abs=1e-4)
    assert bool(output.header["qform_code"]) == (tilt == 0)
    assert b"Doe" not in path.read_bytes()
    with formats.open_image(tmp_path / "series") as series, formats.open_image(path) as converted:
        assert series.spacing.xyz == pytest.approx((0.5, 2, 3))
        assert formats.find_grid_mapping(series, converted) is None
        assert formats.check_output(path, "mask", series) == []


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
@pytest.mark.parametrize("volume", [VOLUME, VOLUME.astype(np.int16) - 2000], ids=["unsigned", "signed"])
def test_compressed_series_is_decoded(tmp_path, syntax, volume):
    save_series(tmp_path / "series", volume, syntax=syntax)
    np.testing.assert_array_equal(read_frames(tmp_path / "series")[0][0, 0], volume, strict=True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"SeriesInstanceUID": "1.3"}, "different DICOM series"),
        ({"ImagePositionPatient": [10, 20, 30]}, "same position"),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}, "size or orientation"),
        ({"NumberOfFrames": 2}, "several slices"),
        ({"PixelSpacing": None}, "no PixelSpacing"),
        ({"PixelData": b"\0\0"}, "truncated"),
    ],
)
def test_inconsistent_slice_is_rejected(tmp_path, fields, cause):
    path = save_series(tmp_path / "series")[2]
    dataset = pydicom.dcmread(path)
    dataset.update(fields)
    dataset.save_as(path)
    with pytest.raises(BrightcliError, match=cause) as error:
        read_frames(tmp_path / "series")
    assert path.name in str(error.value)


def test_missing_or_truncated_slice_is_rejected(tmp_path):
    paths = save_series(tmp_path / "series")
    paths[2].unlink()
    with pytest.raises(BrightcliError, match="6 mm apart, and others 3 mm"):
        formats.open_image(tmp_path / "series")
    paths[2].write_bytes(paths[0].read_bytes()[:200])
    with pytest.raises(BrightcliError, match="damaged"):
        formats.open_image(tmp_path / "series")


def test_directory_of_series_is_a_batch(run_command):
    for seed, name in enumerate(("patient.1", "patient.2")):
        for directory, volume in zip(
            ("before", "after"), generate_pair(seed, shape=(4, 64, 80)), strict=True
        ):
            paths = save_series(Path(directory, name), volume)
    assert run_command("detect before after -o out --fail-above 0.9").status == 0
    assert nibabel.load("out/patient.2.nii.gz").shape == (80, 64, 4)
    report = json.loads(run_command("detect before/patient.1 after/patient.1 -o mask.nii --json").out)
    assert report["volume_unit"] == "mm3"
    result = run_command(f"detect before/patient.2 after/patient.2 -o mask.nii --report {paths[0]}")
    assert "would replace the input" in result.err
    save_series(Path("after/nested/patient.3"))
    assert "gate would not cover" in run_command("detect before after -o out --fail-above 0.9").err
