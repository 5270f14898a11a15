"""Invalid pixels that no nodata tag marks, integrity checks, and uncommon encodings."""

import gzip
import struct

import cv2
import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from astropy.io import fits
from numpy.testing import assert_array_equal
from PIL import Image

from brightcli import formats
from brightcli.blocks import collect_blocks
from brightcli.errors import BrightcliError
from tests.support.formats import (
    generate_noise,
    read_frames,
    read_invalid_mask,
    read_plane,
    save_geotiff,
    write_image,
)

ROWS, COLUMNS = np.indices((70, 90))
FILL_MASK = (ROWS + COLUMNS < 30) | (ROWS % 20 == 7)


@pytest.mark.parametrize("compression", ["lerc", "lerc_deflate", "lerc_zstd"])
@pytest.mark.parametrize(
    "layout", [{}, {"interleave": "band"}, {"tiled": True, "blockxsize": 32, "blockysize": 32}]
)
@pytest.mark.parametrize("content", ["one_band", "shared_mask", "mask_per_band", "alpha", "integer"])
def test_lerc_masks_are_read_as_in_gdal(tmp_path, compression, layout, content):
    if content in ("alpha", "integer"):
        data = generate_noise((4 if content == "alpha" else 3, 70, 90)) | 1
        data[3:] = np.where(FILL_MASK, 0, 255)
    else:
        data = generate_noise((1 if content == "one_band" else 3, 70, 90), "f4")
        data[: 1 if content == "mask_per_band" else None, FILL_MASK] = np.nan
    path = save_geotiff(tmp_path / "a.tif", data, compress=compression, **layout)
    with rasterio.open(path) as file:
        expected = file.read()[:3]
        expected_valid = np.isfinite(expected) & (file.read_masks()[:3] > 0)
    actual, valid = (array[0, :, 0] for array in read_frames(path))
    assert_array_equal(valid, expected_valid)
    assert_array_equal(actual[valid], expected[valid])


@pytest.mark.parametrize("profile", ["GDALGeoTIFF", "GeoTIFF"], ids=["tag", "sidecar"])
def test_nodata_values_require_a_match_in_every_band(tmp_path, profile):
    path = save_geotiff(tmp_path / "a.tif", generate_noise((3, 70, 90)) % 3, PROFILE=profile)
    if profile == "GeoTIFF":
        item = '<MDI key="NODATA_VALUES">0 1 2</MDI>'
        (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset><Metadata>{item}</Metadata></PAMDataset>")
    else:
        with rasterio.open(path, "r+") as file:
            file.update_tags(NODATA_VALUES="0 1 2")
    with rasterio.open(path) as file:
        expected = file.read_masks(1) == 0
    assert expected.any()
    assert_array_equal(read_invalid_mask(path), expected)
    assert not read_invalid_mask(path, nodata="none").any()
    with rasterio.open(write_image(tmp_path / "b.tif", path)) as file:
        assert_array_equal(file.read_masks(1) == 0, expected)


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize(("dtype", "value"), [("u2", 0), ("f4", 0), ("f4", -9999), ("i2", -32768)])
def test_untagged_fill_of_a_georeferenced_raster_is_nodata(tmp_path, band_count, dtype, value):
    scene = generate_noise((band_count, 70, 90), "f4") + 200
    scene[1:, 50] = 0
    path = save_geotiff(tmp_path / "a.tif", np.where(FILL_MASK, value, scene).astype(dtype))
    assert_array_equal(read_invalid_mask(path), FILL_MASK)
    for options in ({"nodata": "none"}, {"as_overlay": True}, {"as_map": True}):
        assert not read_invalid_mask(path, **options).any()
    with formats.open_image(path) as image:
        collect_blocks(image.frames[0])
        assert f"are {value} in every band" in formats.check_border_fill(image)
    with rasterio.open(write_image(tmp_path / "b.tif", path)) as file:
        assert_array_equal(file.read_masks(1) == 0, FILL_MASK)


@pytest.mark.parametrize("content", ["classes", "rainfall", "counts", "blank", "not_georeferenced"])
def test_plausible_zero_is_data(tmp_path, content):
    rng = np.random.default_rng(0)
    data = {
        "classes": 10 * rng.integers(5, 9, FILL_MASK.shape, "u1"),
        "rainfall": rng.exponential(5, FILL_MASK.shape),
        "counts": (3 + rng.exponential(4, FILL_MASK.shape)).astype("u1"),
        "blank": np.zeros(FILL_MASK.shape, "u1"),
        "not_georeferenced": generate_noise(FILL_MASK.shape, "f4"),
    }[content] * ~FILL_MASK
    save = tifffile.imwrite if content == "not_georeferenced" else save_geotiff
    save(tmp_path / "a.tif", data[None])
    assert not read_invalid_mask(tmp_path / "a.tif").any()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_truncated_jpeg_with_an_end_marker_is_rejected(tmp_path, mode, options):
    path = tmp_path / "a.jpg"
    Image.fromarray(generate_noise((70, 90, 3))).convert(mode).save(path, **options)
    content, expected = path.read_bytes(), read_plane(path)
    path.write_bytes(content[:-2] + bytes(5) + content[-2:])
    assert_array_equal(read_plane(path), expected)
    lengths = [len(content) * tenths // 10 for tenths in range(3, 10)] + [len(content) - 12]
    if "restart_marker_rows" in options:
        lengths.append(content.rindex(b"\xff\xd1"))
    for length in lengths:
        path.write_bytes(content[:length] + b"\xff\xd9")
        with pytest.raises(BrightcliError, match="truncated"):
            read_plane(path)


def test_fits_cutout_with_the_checksums_of_its_parent_is_read(tmp_path):
    parent = fits.PrimaryHDU(generate_noise((71, 91), "i2"))
    parent.add_checksum()
    cutout = fits.PrimaryHDU(parent.data[:30, :40].copy())
    header = cutout.header.copy()
    header.update({keyword: parent.header[keyword] for keyword in ("CHECKSUM", "DATASUM")})
    pixels = cutout.data.astype(">i2").tobytes().ljust(2880, b"\0")
    (tmp_path / "a.fits").write_bytes(header.tostring().encode() + pixels)
    assert_array_equal(read_plane(tmp_path / "a.fits"), cutout.data)


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz", "a.fits.fz"])
def test_fits_with_an_incorrect_datasum_is_rejected(tmp_path, name):
    data, path = generate_noise((71, 91), "i2"), tmp_path / "stored.fits"
    hdu = fits.CompImageHDU(data) if name.endswith(".fz") else fits.ImageHDU(data)
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto(path, checksum=True)
    content = bytearray(path.read_bytes())
    encode = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(encode(content))
    assert_array_equal(read_plane(tmp_path / name), data)
    content[-4000] ^= 1
    (tmp_path / name).write_bytes(encode(content))
    with pytest.raises(BrightcliError, match="does not match DATASUM"):
        formats.open_image(tmp_path / name)


@pytest.mark.parametrize(("intent", "is_map"), [("label", False), ("z score", False), ("p value", True)])
def test_nifti_intent_decides_whether_a_file_is_a_map(tmp_path, intent, is_map):
    image = nibabel.Nifti1Image(np.ones((5, 6), "f4"), np.eye(4))
    image.header.set_intent(intent)
    image.to_filename(tmp_path / "a.nii")
    assert read_plane(tmp_path / "a.nii", as_map=is_map).all()
    if not is_map:
        with pytest.raises(BrightcliError, match=f"intent is '{intent}'"):
            formats.open_image(tmp_path / "a.nii", as_map=True)


@pytest.mark.parametrize("channels", ["RGB", "RGBA"])
def test_color_nifti_round_trips(tmp_path, channels):
    samples = generate_noise((5, 6, 7, len(channels))) | 1
    data = samples.view([(channel, "u1") for channel in channels])[..., 0]
    nibabel.Nifti1Image(data, np.eye(4)).to_filename(tmp_path / "in.nii")
    output = nibabel.load(write_image(tmp_path / "a.nii", tmp_path / "in.nii"))
    assert_array_equal(np.asarray(output.dataobj), data, strict=True)


@pytest.mark.parametrize("suffix", [".tif", ".nii"])
def test_time_step_is_converted_between_formats(tmp_path, suffix):
    path, data = tmp_path / f"in{suffix}", generate_noise((5, 1, 9, 11))
    if suffix == ".tif":
        tifffile.imwrite(path, data, imagej=True, metadata={"axes": "TZYX", "finterval": 2500, "tunit": "ms"})
    else:
        image = nibabel.Nifti1Image(data.T, np.eye(4))
        image.header.set_xyzt_units("mm", "msec")
        image.header.set_zooms((1, 1, 1, 2500))
        image.to_filename(path)
    ome_path = write_image(tmp_path / "a.ome.tif", path)
    pixels = tifffile.xml2dict(tifffile.tiffcomment(ome_path))["OME"]["Image"]["Pixels"]
    assert (pixels["TimeIncrement"], pixels["TimeIncrementUnit"]) == (2.5, "s")
    header = nibabel.load(write_image(tmp_path / "a.nii", ome_path)).header
    assert (header.get_zooms()[3], header.get_xyzt_units()[1]) == (2.5, "sec")


@pytest.mark.parametrize("frame_count", [1, 3])
def test_apng_default_image_is_not_a_frame(tmp_path, frame_count):
    data = generate_noise((1 + frame_count, 9, 11))
    default_image, *frames = map(Image.fromarray, data)
    default_image.save(tmp_path / "a.png", save_all=True, default_image=True, append_images=frames)
    assert_array_equal(read_frames(tmp_path / "a.png")[0][:, 0, 0], data[1:])


@pytest.mark.parametrize("code", [65000, 33550], ids=["unknown", "pixel_scale"])
def test_invalid_offset_of_a_private_tag_matters_only_if_the_tag_is_used(tmp_path, code):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, generate_noise((9, 11)), extratags=[(code, "d", 3, (1, 1, 0))], byteorder="<")
    with tifffile.TiffFile(path) as tiff:
        position = tiff.pages.first.tags[code].offset + 8
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, position, 1 << 30)
    path.write_bytes(content)
    if code == 65000:
        assert_array_equal(read_plane(path), tifffile.imread(path))
    else:
        with pytest.raises(BrightcliError, match="invalid offset"):
            formats.open_image(path)


@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 3)])
def test_pfm_matches_opencv(tmp_path, shape):
    data = generate_noise(shape, "f4")
    cv2.imwrite(str(tmp_path / "a.pfm"), data[..., ::-1] if len(shape) == 3 else data)
    assert_array_equal(read_plane(tmp_path / "a.pfm"), data)


def test_pgm_of_4_bits_is_scaled_as_in_pillow(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 8 2 15\n" + bytes(range(16)))
    with Image.open(tmp_path / "a.pgm") as image:
        assert_array_equal(read_plane(tmp_path / "a.pgm"), image)
    assert read_plane(tmp_path / "a.pgm", as_overlay=True).max() == 15


def test_radiance_file_is_named_in_the_error(tmp_path):
    cv2.imwrite(str(tmp_path / "a.hdr"), np.ones((9, 11, 3), "f4"))
    with pytest.raises(BrightcliError, match="Radiance HDR files are not supported"):
        formats.open_image(tmp_path / "a.hdr")


def test_invalid_sidecar_is_named_in_the_error(tmp_path):
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset>")
    tifffile.imwrite(tmp_path / "a.tif", generate_noise((9, 11)))
    with pytest.raises(BrightcliError, match=r"a\.tif\.aux\.xml is not valid XML"):
        formats.open_image(tmp_path / "a.tif")
