"""Reading: invalid pixels, axes, orientation, limits and errors."""

import struct
import sys
import tracemalloc
import zlib

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from brightcli import formats
from brightcli.blocks import Box, Runtime, collect_blocks, use_runtime
from brightcli.errors import BrightcliError
from brightcli.formats.drivers.tiff.pages import PageStack
from tests.support.formats import generate_noise, read_frames, read_invalid_mask, read_plane, save_geotiff

INVALID_MASK = np.zeros((40, 50), bool)
INVALID_MASK[5:20, 10:30] = True
COLOR = generate_noise((40, 50, 3))


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("uint8", 0), ("int16", -9999), ("float32", -3.4e38), ("float32", np.nan)]
)
def test_nodata_applies_per_band_as_in_gdal(tmp_path, dtype, nodata):
    data = generate_noise((2, 40, 50), dtype)
    data[1, INVALID_MASK] = nodata
    path = save_geotiff(tmp_path / "a.tif", data, nodata=nodata)
    with rasterio.open(path) as file:
        assert_array_equal(read_frames(path)[1][0, :, 0], file.read_masks() > 0)
    assert read_frames(path, nodata="none")[1].all() == (not np.isnan(nodata))


def test_rounded_float_minimum_matches_as_nodata(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.where(INVALID_MASK, np.finfo("f4").min, 1).astype("f4"))
    assert_array_equal(read_invalid_mask(tmp_path / "a.tif", nodata=-3.40282e38), INVALID_MASK)


@pytest.mark.parametrize("nodata", [-1, 256, 0.5])
def test_unrepresentable_nodata_invalidates_no_pixel(tmp_path, nodata):
    tifffile.imwrite(tmp_path / "a.tif", COLOR)
    assert not read_invalid_mask(tmp_path / "a.tif", nodata=nodata).any()


@pytest.mark.parametrize("internal", [True, False])
def test_gdal_mask_marks_invalid_pixels(tmp_path, internal):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=internal):
        path = save_geotiff(tmp_path / "a.tif", generate_noise((3, 40, 50)), mask=~INVALID_MASK)
    assert_array_equal(read_invalid_mask(path), INVALID_MASK)
    with formats.open_image(path) as image:
        assert set(image.paths) == set(tmp_path.iterdir())


def test_nodata_is_read_from_aux_xml(tmp_path):
    path = save_geotiff(tmp_path / "a.tif", np.where(INVALID_MASK, 7, 1).astype("u1")[None])
    band = '<PAMRasterBand band="1"><NoDataValue>7.0E+00</NoDataValue></PAMRasterBand>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert_array_equal(read_invalid_mask(path), INVALID_MASK)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".jp2"])
def test_alpha_sets_validity_and_is_not_a_channel(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(np.dstack([COLOR, np.where(INVALID_MASK, 0, 200).astype("u1")])).save(path, lossless=True)
    assert_array_equal(read_invalid_mask(path), INVALID_MASK)
    assert_array_equal(read_plane(path)[~INVALID_MASK], COLOR[~INVALID_MASK])


@pytest.mark.parametrize(("suffix", "mode"), [(".png", "L"), (".png", "P"), (".gif", "P")])
def test_transparent_color_marks_invalid_pixels(tmp_path, suffix, mode):
    image = Image.fromarray(np.where(INVALID_MASK, 3, 9).astype("u1")).convert(mode)
    image.save(tmp_path / f"a{suffix}", transparency=3)
    assert_array_equal(read_invalid_mask(tmp_path / f"a{suffix}"), INVALID_MASK)
    assert (read_plane(tmp_path / f"a{suffix}")[~INVALID_MASK] == 9).all()


def test_premultiplied_alpha_is_unpremultiplied(tmp_path):
    stored = np.full((4, 4, 4), (10, 20, 30, 51), "u1")
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    assert read_plane(tmp_path / "a.tif")[0, 0].tolist() == [50, 100, 150]


def test_palette_nodata_is_a_palette_index(tmp_path):
    tags = [(42113, "s", 0, "1", True)]
    tifffile.imwrite(
        tmp_path / "a.tif", INVALID_MASK.astype("u1"), colormap=generate_noise((3, 256), "u2"), extratags=tags
    )
    assert_array_equal(read_invalid_mask(tmp_path / "a.tif"), INVALID_MASK)


def test_scaled_integers_are_read_as_physical_values(tmp_path):
    stored = np.where(INVALID_MASK, -7, generate_noise((40, 50), "int8").astype("i2") + 200)
    hdu = fits.PrimaryHDU(stored)
    hdu.header.update(BSCALE=0.5, BZERO=10, BLANK=-7)
    hdu.writeto(tmp_path / "a.fits")
    assert_array_equal(read_plane(tmp_path / "a.fits"), fits.getdata(tmp_path / "a.fits"))
    assert_array_equal(read_invalid_mask(tmp_path / "a.fits"), INVALID_MASK)
    nibabel.Nifti1Image(generate_noise((50, 40), "f4"), np.eye(4), dtype="i2").to_filename(tmp_path / "a.nii")
    assert_allclose(read_plane(tmp_path / "a.nii"), nibabel.load(tmp_path / "a.nii").get_fdata().T, rtol=1e-6)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_is_applied(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(COLOR).save(path, exif=exif)
    Image.fromarray(COLOR).save(tmp_path / f"stored{suffix}")
    with Image.open(tmp_path / f"stored{suffix}") as stored:
        copy = stored.copy()
    copy.getexif()[274] = orientation
    expected = np.asarray(ImageOps.exif_transpose(copy))
    assert_array_equal(read_plane(path), expected)
    with formats.open_image(path) as image:
        assert_array_equal(
            image.frames[0].read(Box((0, 3, 7), (1, 9, 20))).data[0, 0], expected[3:9, 7:20, 0]
        )


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("name", "axes"),
    [("a.tif", "TZCYX"), ("a.ome.tif", "CTZYX"), ("a.ome.tif", "ZCTYX"), ("a.tiff", "ZTYXC")],
)
def test_stack_axes_are_read_from_metadata(tmp_path, name, axes, compression):
    data = generate_noise((2, 5, 6, 9, 11), "uint16")
    stored = data.transpose(["TCZYX".index(letter) for letter in axes])
    options = {"imagej": name == "a.tif", "compression": compression, "metadata": {"axes": axes}}
    tifffile.imwrite(tmp_path / name, stored, **options)
    assert_array_equal(read_frames(tmp_path / name)[0], data)


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ((5, 9, 11), None, (1, 1, 5, 9, 11)),
        ((5, 9, 11), "TYX", (5, 1, 1, 9, 11)),
        ((5, 9, 11), "cyx", (1, 5, 1, 9, 11)),
        ((3, 9, 11), "TYX", (3, 1, 1, 9, 11)),
        ((4, 9, 11), "ZYX", (1, 1, 4, 9, 11)),
        ((5, 9, 11, 3), "TYX", (5, 3, 1, 9, 11)),
        ((2, 5, 9, 11), "TZYX", (2, 1, 5, 9, 11)),
        ((9, 11), "TYX", (1, 1, 1, 9, 11)),
        ((9, 11, 3), "TYX", (1, 3, 1, 9, 11)),
    ],
)
def test_axes_override_sets_frame_shape(tmp_path, shape, axes, expected):
    data = generate_noise(shape)
    planar = {"photometric": "rgb", "planarconfig": "separate"} if shape[0] in (3, 4) else {}
    tifffile.imwrite(tmp_path / "a.tif", data, **planar)
    actual, valid = read_frames(tmp_path / "a.tif", axes=axes)
    assert actual.shape == expected
    assert_array_equal((np.moveaxis(actual, 1, -1) if shape[-1] == 3 else actual).ravel(), data.ravel())
    assert valid.all()


@pytest.mark.parametrize(
    ("axes", "cause"), [(None, "--axes TZYX"), ("TYX", "names 3"), ("TTYX", "each once")]
)
def test_ambiguous_or_invalid_axes_are_rejected(tmp_path, axes, cause):
    tifffile.imwrite(tmp_path / "a.tif", generate_noise((2, 5, 9, 11)))
    with pytest.raises(BrightcliError, match=cause):
        formats.open_image(tmp_path / "a.tif", axes=axes)


@pytest.mark.parametrize("axes", ["XYT", "TYX"])
def test_nifti_axes_override_accepts_either_order(tmp_path, axes):
    nibabel.Nifti1Image(generate_noise((11, 9, 5)), np.eye(4)).to_filename(tmp_path / "a.nii")
    assert read_frames(tmp_path / "a.nii", axes=axes)[0].shape == (5, 1, 1, 9, 11)


def test_appended_pages_are_read_as_a_stack(tmp_path):
    data = generate_noise((5, 9, 11))
    for page in data:
        tifffile.imwrite(tmp_path / "a.tif", page, append=True)
    assert_array_equal(read_frames(tmp_path / "a.tif")[0][0, 0], data)


@pytest.mark.parametrize("shape", ["[90, 110]", "[5, 9, 11]", "[7, 7]"])
def test_stale_shape_description_is_ignored(tmp_path, shape):
    tifffile.imwrite(
        tmp_path / "a.tif", generate_noise((9, 11)), metadata=None, description=f'{{"shape": {shape}}}'
    )
    assert_array_equal(read_plane(tmp_path / "a.tif"), generate_noise((9, 11)))


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_animation_is_read_as_a_time_series(tmp_path, suffix):
    data = generate_noise((3, 9, 11))
    first, *rest = map(Image.fromarray, data)
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=rest, lossless=True)
    assert_array_equal(read_frames(tmp_path / f"a{suffix}")[0][:, 0, 0], data)


def test_multifile_ome_set_requires_all_files(tmp_path):
    data = generate_noise((2, 9, 11))
    tiff_data = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(2)
    )
    sizes = 'SizeX="11" SizeY="9" SizeZ="2" SizeC="1" SizeT="1"'
    pixels = f'<Pixels DimensionOrder="XYZCT" Type="uint8" {sizes}>{tiff_data}</Pixels>'
    for z in range(2):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{z}"><Image>{pixels}</Image></OME>'
        tifffile.imwrite(tmp_path / f"{z}.ome.tif", data[z], description=xml, metadata=None)
    assert_array_equal(read_frames(tmp_path / "0.ome.tif")[0][0, 0], data)
    (tmp_path / "1.ome.tif").unlink()
    with pytest.raises(BrightcliError, match="only 1 of its 2 planes"):
        formats.open_image(tmp_path / "0.ome.tif")


def test_large_gzipped_volume_is_read_through_a_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr("brightcli.formats.drivers.array_file.MAX_IN_MEMORY_BYTES", 0)
    nibabel.Nifti1Image(generate_noise((11, 9, 5)), np.eye(4)).to_filename(tmp_path / "a.nii.gz")
    assert_array_equal(read_frames(tmp_path / "a.nii.gz")[0][0, 0], generate_noise((11, 9, 5)).T)


@pytest.mark.parametrize(
    ("shape", "options"), [((1500, 2048), {"tile": (256, 256)}), ((1100, 17000), {"rowsperstrip": 8})]
)
# Threads can drift apart by more than a small cache holds.
@pytest.mark.parametrize(("thread_count", "spare_bytes"), [(1, 1 << 20), (3, 32 << 20)])
def test_scan_decodes_each_segment_once(tmp_path, monkeypatch, shape, options, thread_count, spare_bytes):
    tifffile.imwrite(tmp_path / "a.tif", np.ones(shape, "u1"), compression="zstd", **options)
    decoded_keys, decode = [], PageStack._decode_segment
    monkeypatch.setattr(
        PageStack, "_decode_segment", lambda self, key: decoded_keys.append(key) or decode(self, key)
    )
    monkeypatch.setattr("brightcli.formats.drivers.tiff.cache.SPARE_BYTES", spare_bytes)
    with use_runtime(Runtime(thread_count=thread_count)), formats.open_image(tmp_path / "a.tif") as image:
        assert collect_blocks(image.frames[0]).data.all()
    assert len(decoded_keys) == len(set(decoded_keys))


def save_sparse_tiff(path, side_length):
    profile = {"count": 1, "dtype": "uint8", "nodata": 9, "tiled": True, "sparse_ok": True, "bigtiff": "yes"}
    tiles = {"blockxsize": 4096, "blockysize": 4096, "transform": rasterio.Affine.scale(2)}
    rasterio.open(path, "w", width=side_length, height=side_length, **profile, **tiles).close()
    return path


def test_omitted_tiles_of_a_large_sparse_tiff_are_invalid(tmp_path):
    with formats.open_image(save_sparse_tiff(tmp_path / "a.tif", 100_000)) as image:
        assert not image.frames[0].read(Box((0, 99_990, 99_990), (1, 100_000, 100_000))).valid.any()


def test_limits_are_checked_from_the_header(tmp_path):
    with pytest.raises(BrightcliError, match="pixels in a frame, which exceeds the limit"):
        formats.open_image(save_sparse_tiff(tmp_path / "a.tif", 300_000))
    tifffile.imwrite(tmp_path / "b.tif", generate_noise((1025, 2, 2)), metadata={"axes": "CYX"})
    with pytest.raises(BrightcliError, match="1,025 channels"):
        formats.open_image(tmp_path / "b.tif")


def test_png_over_the_memory_limit_is_rejected_from_its_header(tmp_path):
    Image.new("RGB", (1, 1)).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", 900_000, 900_000)
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(BrightcliError, match="must be decoded in memory"):
        formats.open_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.dcm", b"x", "DICOM.*dcm2niix"),
        ("IM0001", bytes(128) + b"DICM", "DICOM"),
        ("a.NEF", b"MM\0*", "camera raw"),
        ("a.bsq", b"x", "ENVI.*gdal_translate"),
        ("a.tif", b"", "empty"),
        ("a.tif", b"<html>", "not a TIFF"),
        ("a.nii.gz", b"<html>", "not a NIfTI"),
        ("a.txt", b"hello", "not an image"),
    ],
)
def test_unsupported_file_error_gives_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BrightcliError, match=f"{name}: .*{cause}"):
        formats.open_image(tmp_path / name)


def test_missing_file_directory_and_complex_pixels_are_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((4, 4), "complex64"))
    for name, cause in (("b.tif", "no such file"), (".", "directory"), ("a.tif", "complex")):
        with pytest.raises(BrightcliError, match=cause):
            formats.open_image(tmp_path / name)


def test_missing_extra_error_gives_the_install_command(tmp_path, monkeypatch):
    fits.writeto(tmp_path / "a.fits", generate_noise((4, 4)))
    monkeypatch.setitem(sys.modules, "astropy", None)
    with pytest.raises(BrightcliError, match=r"pip install 'brightcli\[fits\]'"):
        formats.open_image(tmp_path / "a.fits")


def test_decoding_error_names_the_file(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", generate_noise((40, 50)) // 64, compression="zlib")
    content = (tmp_path / "a.tif").read_bytes()
    (tmp_path / "a.tif").write_bytes(content[:-200] + bytes(200))
    with (
        formats.open_image(tmp_path / "a.tif") as image,
        pytest.raises(BrightcliError, match=r"a\.tif.*damaged"),
    ):
        collect_blocks(image.frames[0])


@pytest.mark.parametrize(
    ("name", "expected_parts", "is_image"),
    [
        ("a.b.NII.GZ", ("a.b", ".NII.GZ"), True),
        ("x/a.ome.tif", ("a", ".ome.tif"), True),
        ("2020.01.tif", ("2020.01", ".tif"), True),
        ("a.tif.json", ("a.tif", ".json"), False),
        ("a.tif.msk", ("a.tif", ".msk"), False),
        ("._a.tif", ("._a", ".tif"), False),
    ],
)
def test_split_name_and_is_image_name(name, expected_parts, is_image):
    assert formats.split_name(name) == expected_parts
    assert formats.is_image_name(name) == is_image


def test_undeclared_border_fill_causes_a_warning(tmp_path):
    def check_border(data, **options):
        tifffile.imwrite(tmp_path / "a.tif", data)
        with formats.open_image(tmp_path / "a.tif", **options) as image:
            return formats.check_border_fill(image)

    scene = generate_noise((300, 400), "int16")
    rows, columns = np.indices(scene.shape)
    for fill in (abs(rows - 150) / 150 + abs(columns - 200) / 200 > 1, columns < 30, rows > 280):
        assert "--nodata -9999" in check_border(np.where(fill, -9999, scene))
    assert check_border(np.where(columns < 30, 0, scene), nodata="none") is None
    assert check_border(scene) is None
    assert check_border((scene > 28000).astype("u1") + 1) is None
    assert check_border(np.maximum(scene, 0)) is None
    assert check_border(np.where(rows % 50 < 10, scene, 255)) is None


def test_prefetch_changes_neither_pixels_nor_errors(tmp_path):
    Image.fromarray(COLOR).save(tmp_path / "a.bmp")
    (tmp_path / "truncated.bmp").write_bytes((tmp_path / "a.bmp").read_bytes()[:-500])
    with (
        use_runtime(Runtime(thread_count=2)),
        formats.open_image(tmp_path / "a.bmp") as intact,
        formats.open_image(tmp_path / "truncated.bmp") as truncated,
    ):
        intact.prefetch()
        truncated.prefetch()
        assert_array_equal(collect_blocks(intact.frames[0]).data[0, 0], COLOR[..., 0])
        with pytest.raises(BrightcliError, match="truncated"):
            collect_blocks(truncated.frames[0])


@pytest.mark.parametrize(
    ("mode", "options"),
    [("L", {}), ("RGB", {"progressive": True}), ("RGB", {"keep_rgb": True}), ("CMYK", {})],
)
@pytest.mark.parametrize("trailer", [b"", b"vendor data"])
def test_jpeg_pixels_match_pillow(tmp_path, mode, options, trailer):
    path = tmp_path / "a.jpg"
    Image.fromarray(COLOR).convert(mode).save(path, **options)
    path.write_bytes(path.read_bytes() + trailer)
    with Image.open(path) as file:
        assert_allclose(read_plane(path).astype(int), file.convert("L" if mode == "L" else "RGB"), atol=1)


def test_ycbcr_tiff_is_read_as_rgb(tmp_path):
    constant = np.full((32, 32, 3), (200, 100, 50), "u1")
    Image.fromarray(constant).convert("YCbCr").save(tmp_path / "a.tif", compression="tiff_lzw")
    tifffile.imwrite(tmp_path / "b.tif", constant, compression="jpeg", tile=(16, 16))
    for name in ("a.tif", "b.tif"):
        assert_allclose(read_plane(tmp_path / name).astype(int), constant, atol=3)


def test_axes_override_reads_rgba_planes_as_a_stack(tmp_path):
    masks = (generate_noise((4, 9, 11)) > 127).astype("u1")
    tifffile.imwrite(tmp_path / "a.tif", masks, photometric="rgb", planarconfig="separate")
    data, valid = read_frames(tmp_path / "a.tif", axes="ZYX")
    assert_array_equal(data[0, 0], masks)
    assert valid.all()


def test_omitted_tiles_of_a_sparse_float_tiff_are_invalid(tmp_path):
    data = np.full((1, 32, 32), np.nan, "f4")
    data[:, :16, :16] = 1
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True}
    assert_array_equal(
        read_invalid_mask(save_geotiff(tmp_path / "a.tif", data, nodata=np.nan, **tiles)), np.isnan(data[0])
    )


def test_gif_over_the_memory_limit_is_rejected_before_decoding(tmp_path, monkeypatch):
    Image.fromarray(COLOR).save(tmp_path / "a.gif")
    (tmp_path / "a.gif").write_bytes((tmp_path / "a.gif").read_bytes()[:-500])
    monkeypatch.setattr("brightcli.formats.limits._MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr("brightcli.formats.limits.get_memory_limit", lambda: 1000)
    with pytest.raises(BrightcliError, match="must be decoded in memory"):
        formats.open_image(tmp_path / "a.gif")


@pytest.mark.parametrize("suffix", [".bmp", ".gif", ".webp"])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (5, 3), (4, 4), (3, 1)])
def test_short_axes_are_not_mistaken_for_channels(tmp_path, suffix, shape):
    data = generate_noise(shape)
    Image.fromarray(data).save(tmp_path / f"a{suffix}", lossless=True)
    assert_array_equal(read_frames(tmp_path / f"a{suffix}")[0][0, 0, 0], data, strict=True)


def test_narrow_box_of_many_planes_is_read_in_bounded_memory(tmp_path):
    volume = generate_noise((100, 200, 1500))
    tifffile.imwrite(tmp_path / "a.tif", volume, photometric="minisblack")
    box = Box((0, 10, 700), (100, 190, 720))
    with formats.open_image(tmp_path / "a.tif") as image:
        tracemalloc.start()
        block = image.frames[0].read(box)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert_array_equal(block.data, volume[None][box.slices])
    assert peak_bytes < volume.nbytes / 3
