"""Writing: outputs are verified with independent libraries."""

import errno
import io
import os
import zlib

import imagecodecs
import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from astropy.io import fits
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from brightcli import formats
from brightcli.blocks import ArraySource, RawFile, Runtime, scan_blocks, use_runtime
from brightcli.errors import BrightcliError
from brightcli.provenance import Provenance
from brightcli.spatial.units import METERS_PER_UNIT
from tests.support.formats import (
    generate_noise,
    read_frames,
    read_invalid_mask,
    read_plane,
    save_geotiff,
    write_image,
)

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

INVALID_MASK = np.zeros((40, 50), bool)
INVALID_MASK[5:20, 10:30] = True
DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "float32", "float64"]


def save_template(directory, shape=(1, 1, 1, 40, 50), axes="TCZYX", dtype="uint8"):
    stored = np.zeros(shape, dtype).transpose(["TCZYX".index(letter) for letter in axes])
    tifffile.imwrite(directory / "like.tif", stored, photometric="minisblack", metadata={"axes": axes})
    return directory / "like.tif"


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".nii", ".nii.gz", ".fits", ".fits.gz", ".png"])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(*[st.integers(1, 4)] * 3, st.integers(2, 40), st.integers(2, 40)),
    axes=st.sampled_from(["TCZYX", "TZCYX", "ZTYXC", "CZTYX"]),
    dtype=st.sampled_from(DTYPES),
    compress=st.booleans(),
)
def test_every_writer_round_trips(tmp_path_factory, suffix, shape, axes, dtype, compress):
    directory = tmp_path_factory.mktemp("round_trip")
    if suffix == ".png":
        shape, dtype = (1, 1 + shape[1] % 2 * 2, 1, *shape[3:]), "uint16" if compress else "uint8"
    data = generate_noise(shape, dtype)
    valid = generate_noise(shape) > 30 if data.dtype.kind == "f" else np.ones(shape, bool)
    path = write_image(
        directory / f"a{suffix}",
        save_template(directory, shape, axes),
        "image",
        data,
        valid,
        compress=compress,
    )
    actual, actual_valid = read_frames(path)
    assert_array_equal(actual_valid, valid, strict=True)
    assert_array_equal(actual[valid], data[valid], strict=True)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("shape", [(1, 700, 900), (3, 37, 8300), (2, 300, 8200)])
def test_output_is_independent_of_thread_count(tmp_path, shape, compress):
    data = generate_noise(shape, "uint16") >> 12
    mask = np.ones(shape[1:], bool)
    mask[20:30, 100:700] = False
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        source = save_geotiff(tmp_path / "in.tif", data, mask=mask)
    contents = set()
    for thread_count in (1, 3):
        with use_runtime(Runtime(thread_count=thread_count)):
            contents.add(write_image(tmp_path / "a.tif", source, compress=compress).read_bytes())
    assert len(contents) == 1
    with rasterio.open(tmp_path / "a.tif") as file:
        assert_array_equal(file.read(), data * mask)
        assert_array_equal(file.dataset_mask() > 0, mask)


def test_compressed_tiff_accepts_frames_with_different_grids(tmp_path):
    data = generate_noise((3, 1, 1, 700, 900)) >> 6
    with (
        formats.open_image(save_template(tmp_path, data.shape)) as like,
        formats.create_image(tmp_path / "a.tif", "a.tif", "image", like, compress=True) as output,
    ):
        for frame_index, working_channel_count in enumerate((2, 1, 8)):
            source = ArraySource(data[frame_index])
            source.working_channel_count = working_channel_count
            scan_blocks(source, output.get_frame_consumer(frame_index))
    assert_array_equal(tifffile.imread(tmp_path / "a.tif"), data.squeeze())


@pytest.mark.parametrize("compress", [False, True])
def test_large_output_is_bigtiff(tmp_path, monkeypatch, compress):
    monkeypatch.setattr("brightcli.formats.drivers.tiff.writer.MAX_CLASSIC_TIFF_BYTES", 1000)
    data = generate_noise((1, 1, 1, 40, 50))
    with tifffile.TiffFile(
        write_image(tmp_path / "a.tif", save_template(tmp_path), "image", data, compress=compress)
    ) as file:
        assert file.is_bigtiff
        assert_array_equal(file.asarray(), data.squeeze())


@pytest.mark.parametrize("kind", ["image", "map", "mask", "labels"])
@pytest.mark.parametrize("profile", [{}, {"endianness": "big", "interleave": "band"}])
def test_geotiff_output_keeps_the_georeference(tmp_path, kind, profile):
    transform = rasterio.Affine(10, 2, 5e5, 3, -20, 4e6)
    source = save_geotiff(
        tmp_path / "in.tif", generate_noise((5, 40, 50)), transform=transform, nodata=0, **profile
    )
    dtype = {"map": "float32", "labels": "uint32"}.get(kind, "uint8")
    data = np.ones((1, 5 if kind == "image" else 1, 1, 40, 50), dtype)
    with rasterio.open(write_image(tmp_path / "a.tif", source, kind, data)) as file:
        assert (file.crs, file.transform) == ("EPSG:32633", transform)
        assert str(file.nodata) == {"image": "0.0", "map": "nan"}.get(kind, "None")
        assert bool(file.compression) == (kind in ("mask", "labels"))
        assert_array_equal(file.read(), data[0, :, 0], strict=True)


@pytest.mark.parametrize(
    ("input_dtype", "nodata", "dtype", "expected"),
    [
        ("uint8", 0, "uint8", 0),
        ("uint8", 255, "uint8", 255),
        ("uint16", 65535, "uint8", 255),
        ("int16", -9999, "uint16", 0),
        ("float32", np.nan, "int16", -32768),
        ("float32", -9999, "float32", -9999),
        ("float32", 0, "float32", 0),
        ("float32", float(np.finfo("f4").min), "float32", float(np.finfo("f4").min)),
    ],
)
def test_nodata_marks_exactly_the_invalid_pixels(tmp_path, input_dtype, nodata, dtype, expected):
    source = save_geotiff(
        tmp_path / "in.tif", np.where(INVALID_MASK, nodata, 1).astype(input_dtype)[None], nodata=nodata
    )
    data = np.full((1, 1, 1, 40, 50), expected, dtype)
    path = write_image(tmp_path / "a.tif", source, "image", data, ~INVALID_MASK[None, None, None])
    assert_array_equal(read_invalid_mask(path), INVALID_MASK)
    with rasterio.open(path) as file:
        assert file.nodata == expected
        assert_allclose(file.read(1).astype(float), expected, rtol=1e-5, atol=1)
        if expected > -1e30:  # GDAL's own comparison overflows at the end of the range
            assert_array_equal(file.read_masks(1) == 0, INVALID_MASK)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ome.tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_partial_alpha_is_preserved(tmp_path, suffix, channel_count):
    stored = generate_noise((40, 50, channel_count + 1))
    stored[..., -1] = np.where(INVALID_MASK, 0, 255)
    stored[0, :, -1] = range(1, 51)
    Image.fromarray(stored).save(tmp_path / "in.png")
    with Image.open(write_image(tmp_path / f"a{suffix}", tmp_path / "in.png")) as file:
        assert_array_equal(np.asarray(file), stored * ~INVALID_MASK[..., None])


@pytest.mark.parametrize("suffix", [".png", ".fits", ".tif"])
def test_nodata_override_is_recorded(tmp_path, suffix):
    tifffile.imwrite(tmp_path / "in.tif", np.where(INVALID_MASK, 7, 300).astype("u2"))
    assert_array_equal(
        read_invalid_mask(
            write_image(tmp_path / f"a{suffix}", tmp_path / "in.tif", open_options={"nodata": 7})
        ),
        INVALID_MASK,
    )


@pytest.mark.parametrize("suffix", [".jpg", ".nii"])
def test_invalid_pixels_are_rejected_if_the_format_cannot_mark_them(tmp_path, suffix):
    source = save_geotiff(tmp_path / "in.tif", (~INVALID_MASK).astype("u1")[None], nodata=0)
    with pytest.raises(BrightcliError, match="has invalid pixels"):
        write_image(tmp_path / f"a{suffix}", source)


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".png", ".nii.gz", ".fits"])
def test_map_round_trips_with_its_provenance(tmp_path, suffix):
    provenance = Provenance(basic=True, windows=("cross", 5, "cross"), learnt_from=123_456_789_012)
    p_values = np.geomspace(1e-30, 1, 2000, dtype="f4").reshape(1, 1, 1, 40, 50)
    valid = ~INVALID_MASK[None, None, None]
    path = write_image(
        tmp_path / f"a{suffix}", save_template(tmp_path), "map", p_values, valid, provenance=provenance
    )
    with formats.open_image(path, as_map=True) as image:
        assert (image.provenance, image.dtype) == (provenance, "float32")
    actual, actual_valid = read_frames(path, as_map=True)
    assert_array_equal(actual_valid, valid)
    assert_allclose(actual[valid], p_values[valid], rtol=0, atol=1.001 / 65535 if suffix == ".png" else 0)
    assert actual[valid].min() > 0
    if suffix != ".png":
        with formats.open_image(write_image(tmp_path / f"copy{suffix}", path)) as image:
            assert image.provenance is None


def test_png_without_provenance_is_a_map_only_if_its_histogram_is_uniform(tmp_path):
    levels = generate_noise((100, 100), "uint16")
    levels[:30] = 1
    (tmp_path / "map.png").write_bytes(imagecodecs.png_encode(levels))
    (tmp_path / "photo.png").write_bytes(
        imagecodecs.png_encode((generate_noise((100, 100), "f4") * 250).clip(0).astype("u2"))
    )
    assert_allclose(read_plane(tmp_path / "map.png", as_map=True), levels.clip(1) / 65535, rtol=1e-6)
    assert (
        read_plane(tmp_path / "map.png").dtype
        == read_plane(tmp_path / "photo.png", as_map=True).dtype
        == "uint16"
    )


def test_nifti_map_is_float_on_the_input_grid(tmp_path):
    affine = np.array([[0, -2, 0, 9], [1.5, 0, 0, -4], [0, 0, 3, 7], [0, 0, 0, 1]])
    source = nibabel.Nifti1Image(
        generate_noise((6, 5, 4, 2), "f4"), affine, nibabel.Nifti1Header(endianness=">"), dtype="i2"
    )
    source.header["pixdim"][4] = 2.5
    source.to_filename(tmp_path / "in.nii")
    p_values = np.full((2, 1, 4, 5, 6), 1e-7, "f4")
    p_values[1, 0, 1, 2, 3] = np.nan
    output = nibabel.load(write_image(tmp_path / "a.nii.gz", tmp_path / "in.nii", "map", p_values))
    assert_array_equal(output.affine, affine)
    assert output.header.get_zooms() == (1.5, 2, 3, 2.5)
    assert_array_equal(np.asarray(output.dataobj), p_values[:, 0].T, strict=True)


@pytest.mark.parametrize("shape", [(40, 50), (3, 40, 50), (1, 5, 40, 50)])
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_fits_output_keeps_the_header_except_storage_keywords(tmp_path, shape, dtype):
    source = fits.PrimaryHDU(generate_noise(shape, "uint16"), fits.Header({"OBJECT": "M 31", "CRVAL1": 10.5}))
    source.writeto(tmp_path / "in.fits", checksum=True)
    with fits.open(
        write_image(tmp_path / "a.fits", tmp_path / "in.fits", dtype=dtype), checksum=True
    ) as hdus:
        hdus.verify("exception")
        header = hdus[0].header
        assert (header["OBJECT"], header["CRVAL1"], "CHECKSUM" in header) == ("M 31", 10.5, False)
        assert_array_equal(hdus[0].data, generate_noise(shape, "uint16"))
        assert hdus[0].data.dtype.name == dtype


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".nii"])
@pytest.mark.parametrize("kind", ["image", "labels"])
def test_hyperstack_keeps_its_axes_and_spacing(tmp_path, suffix, kind):
    fields = {"axes": "TZCYX", "unit": "um", "spacing": 3, "finterval": 2.5}
    data = generate_noise((2, 5, 3, 9, 11), "uint16")
    tifffile.imwrite(tmp_path / "in.tif", data, imagej=True, resolution=(4, 2), metadata=fields)
    labels = np.ones((2, 1, 5, 9, 11), "u4") if kind == "labels" else None
    path = write_image(tmp_path / f"a{suffix}", tmp_path / "in.tif", kind, labels)
    with formats.open_image(path) as image:
        assert (image.spacing, len(image.frames)) == ((3, 0.5, 0.25, "um"), 2)
    if (suffix, kind) == (".tif", "image"):
        with tifffile.TiffFile(path) as file:
            assert (file.series[0].axes, file.imagej_metadata["finterval"]) == ("TZCYX", 2.5)
            assert_array_equal(file.asarray(), data)


def test_jpeg_output_is_oriented_and_keeps_exif(tmp_path):
    exif = Image.Exif()
    exif.update({274: 6, 271: "Maker"})
    Image.linear_gradient("L").resize((50, 40)).convert("RGB").save(tmp_path / "in.jpg", exif=exif)
    with Image.open(write_image(tmp_path / "a.JPG", tmp_path / "in.jpg")) as file:
        assert dict(file.getexif()) == {271: "Maker"}
        assert_allclose(np.asarray(file).astype(int), read_plane(tmp_path / "in.jpg"), atol=3)


@pytest.mark.parametrize(
    ("name", "kind", "shape", "dtype", "cause"),
    [
        ("a.jpg", "map", (1, 1, 1), "u1", "lossy"),
        ("a.webp", "mask", (1, 1, 1), "u1", "lossy"),
        ("a.png", "mask", (1, 1, 2), "u1", "volume"),
        ("a.png", "map", (2, 1, 1), "u1", "time series"),
        ("a.png", "image", (1, 4, 1), "u1", "4 channels"),
        ("a.png", "image", (1, 1, 1), "f4", "not float32"),
        ("a.jpg", "image", (1, 1, 1), "u2", "not uint16"),
        ("a.bmp", "image", (1, 1, 1), "u1", "cannot be written"),
    ],
)
def test_output_beyond_the_format_capabilities_is_rejected(tmp_path, name, kind, shape, dtype, cause):
    with formats.open_image(save_template(tmp_path, (*shape, 8, 8), dtype=dtype)) as like:
        with pytest.raises(BrightcliError, match=f"{name}: .*{cause}"):
            formats.check_output(name, kind, like)
        assert formats.check_output("a.tif", kind, like) == []


def test_losing_the_georeference_causes_a_warning(tmp_path):
    with formats.open_image(save_geotiff(tmp_path / "in.tif", generate_noise((1, 8, 8)))) as like:
        assert "coordinates" in formats.check_output("a.png", "mask", like)[0]


def test_png_labels_over_16_bits_are_rejected(tmp_path):
    labels = np.full((1, 1, 1, 40, 50), 65535, "u4")
    assert (
        read_plane(write_image(tmp_path / "a.png", save_template(tmp_path), "labels", labels)) == 65535
    ).all()
    with pytest.raises(BrightcliError, match="65,535 regions"):
        write_image(tmp_path / "a.png", save_template(tmp_path), "labels", labels + 1)


@pytest.mark.parametrize("name", ["a.tif", "a.nii", "a.fits.gz"])
def test_disk_full_error_names_the_output(tmp_path, monkeypatch, name):
    class FullDiskFile(io.FileIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(RawFile, "_acquire_handle", lambda _: FullDiskFile(tmp_path / "full", "w"))
    with pytest.raises(BrightcliError, match=f"{name}: cannot be written: no space"):
        write_image(tmp_path / name, save_template(tmp_path), data=generate_noise((1, 1, 1, 40, 50)))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    "name", ["a.tif", "a.ome.tif", "stack.tif", "stack.ome.tif", "a.png", "a.jpg", "a.nii.gz"]
)
def test_truncated_output_is_rejected_on_reading(tmp_path, name, compress):
    data = generate_noise((3 if "stack" in name else 1, 1, 1, 20, 24))
    path = write_image(tmp_path / name, save_template(tmp_path, data.shape), "image", data, compress=compress)
    content = path.read_bytes()
    for length in range(0, len(content) - 20, 23):
        path.write_bytes(content[:length])
        with pytest.raises(BrightcliError, match=name):
            read_frames(path)


def test_gzipped_output_is_one_member_with_the_uncompressed_content(tmp_path):
    data = generate_noise((1, 1, 3, 500, 600), "float32")
    like = save_template(tmp_path, data.shape)
    uncompressed, compressed = (
        write_image(tmp_path / name, like, "image", data).read_bytes() for name in ("a.nii", "a.nii.gz")
    )
    assert zlib.decompressobj(wbits=31).decompress(compressed) == uncompressed


@pytest.mark.parametrize("suffix", [".tif", ".ome.tif", ".nii"])
@pytest.mark.parametrize("unit", METERS_PER_UNIT)
def test_spacing_round_trips_in_every_unit(tmp_path, suffix, unit):
    fields = {"axes": "ZYX", "unit": unit, "spacing": 3}
    tifffile.imwrite(
        tmp_path / "in.tif", generate_noise((5, 9, 11)), imagej=True, resolution=(4, 2), metadata=fields
    )
    with formats.open_image(write_image(tmp_path / f"a{suffix}", tmp_path / "in.tif")) as image:
        assert image.spacing.convert_unit(unit).xyz == pytest.approx((0.25, 0.5, 3))
