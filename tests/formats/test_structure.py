"""Files with several images, sets of files, overlays and transparency."""

import gzip

import nibabel
import numpy as np
import psutil
import pytest
import tifffile
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from brightcli import formats
from brightcli.blocks import Runtime, collect_blocks, use_runtime
from brightcli.cli.app import run
from brightcli.errors import BrightcliError
from tests.support.formats import generate_noise, read_plane, save_geotiff, write_image


def count_open_handles():
    process = psutil.Process()
    return process.num_handles() if psutil.WINDOWS else process.num_fds()


@pytest.fixture
def fits_path(tmp_path):
    extensions = [
        fits.ImageHDU(generate_noise((9, 11), seed=seed), name=name, ver=version)
        for seed, (name, version) in enumerate([("SCI", 1), ("ERR", 1), ("SCI", 2)])
    ]
    fits.HDUList([fits.PrimaryHDU(), *extensions]).writeto(tmp_path / "a.fits")
    return tmp_path / "a.fits"


@pytest.mark.parametrize(("selector", "key"), [("1", 1), ("3", 3), ("err", "ERR"), ("SCI, 2", ("SCI", 2))])
def test_selector_reads_the_same_hdu_as_astropy(fits_path, selector, key):
    assert_array_equal(read_plane(f"{fits_path}[{selector}]"), fits.getdata(fits_path, key))
    assert formats.resolve_image_files(f"{fits_path}[{selector}]") == [fits_path]


@pytest.mark.parametrize("selector", ["", "[SCI]", "[0]", "[4]", "[DQ]"])
def test_ambiguous_fits_name_is_rejected(fits_path, selector):
    with pytest.raises(BrightcliError, match=r"select one of \[1\], \[2\], \[3\], as in .*a\.fits\[1\]"):
        formats.open_image(f"{fits_path}{selector}")


def test_selector_is_part_of_the_stem_unless_a_file_has_that_name(tmp_path):
    assert formats.split_name("a.ome.tif[1]") == ("a_1", ".ome.tif")
    assert formats.is_image_name("a.fits[SCI]")
    assert not formats.is_image_name("a.txt[1]")
    tifffile.imwrite(tmp_path / "a.tif[1]", generate_noise((9, 11)))
    assert_array_equal(read_plane(tmp_path / "a.tif[1]"), generate_noise((9, 11)))


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_tiff_with_different_images_requires_a_selector(tmp_path, name):
    path = tmp_path / name
    with tifffile.TiffWriter(path) as file:
        for size in (9, 20):
            file.write(generate_noise((size, 11)), metadata={"PhysicalSizeX": size, "PhysicalSizeY": size})
    for selector in ("", "[2]"):
        with pytest.raises(BrightcliError, match=r"select one of \[0\], \[1\]"):
            formats.open_image(f"{path}{selector}")
    assert_array_equal(read_plane(f"{path}[1]"), tifffile.imread(path, series=1))
    with formats.open_image(f"{path}[1]") as image:
        assert image.spacing == ((None, 20, 20, "um") if ".ome" in name else None)


@pytest.mark.parametrize("compress", [False, True])
def test_ome_positions_and_acquisition_metadata_are_kept(tmp_path, compress):
    data = generate_noise((2, 3, 2, 9, 11), "uint16")
    channels = {"Name": ["a", "b"], "Color": [255, -1], "EmissionWavelength": [510.0, 600.0]}
    with tifffile.TiffWriter(tmp_path / "in.ome.tif") as file:
        for position, pixels in enumerate(data):
            planes = {"PositionX": [position] * 6, "DeltaT": list(range(6)), "ExposureTime": [0.1, 0.2] * 3}
            file.write(pixels, metadata={"axes": "TCYX", "Channel": channels, "Plane": planes})
    path = write_image(tmp_path / "a.tif", tmp_path / "in.ome.tif", compress=compress)
    with formats.open_image(path) as image:
        assert (image.position_count, len(image.frames)) == (2, 6)
    expected, actual = (
        tifffile.xml2dict(tifffile.tiffcomment(name))["OME"] for name in (tmp_path / "in.ome.tif", path)
    )
    assert actual["Image"] == expected["Image"]
    assert "UUID" not in actual
    for position, pixels in enumerate(data):
        assert_array_equal(tifffile.imread(path, series=position), pixels)


def save_ome_set(directory, data, has_companion):
    """Save one file for each plane of `data`, which has axes (T, Y, X). Return all paths."""
    paths = [directory / f"{index:03}.ome.tif" for index in range(len(data))]
    tiff_data = "".join(
        f'<TiffData FirstT="{index}" PlaneCount="1">'
        f'<UUID FileName="{path.name}">urn:uuid:{index}</UUID></TiffData>'
        for index, path in enumerate(paths)
    )
    sizes = f'SizeX="11" SizeY="9" SizeZ="1" SizeC="1" SizeT="{len(data)}"'
    sizes += ' PhysicalSizeX="2" PhysicalSizeY="2"'
    image = f'<Image><Pixels DimensionOrder="XYZCT" Type="uint8" {sizes}>{tiff_data}</Pixels></Image>'
    content = '<BinaryOnly MetadataFile="a.companion.ome"/>' if has_companion else image
    for index, path in enumerate(paths):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}">{content}</OME>'
        tifffile.imwrite(path, data[index], description=xml, metadata=None)
    if has_companion:
        paths.append(directory / "a.companion.ome")
        paths[-1].write_text(f'<?xml version="1.0"?><OME UUID="urn:uuid:companion">{image}</OME>')
    return paths


@pytest.mark.parametrize("has_companion", [False, True])
def test_ome_set_is_one_image_with_few_open_files(tmp_path, has_companion):
    data = generate_noise((40, 9, 11))
    paths = save_ome_set(tmp_path, data, has_companion)
    assert formats.resolve_image_files(paths[0]) == formats.resolve_image_files(paths[7]) == paths
    handle_count = count_open_handles()
    with formats.open_image(paths[7]) as image:
        assert_array_equal([collect_blocks(frame).data[0, 0] for frame in image.frames], data)
        assert count_open_handles() < handle_count + 10
        assert (image.axes, image.spacing.x, set(image.paths)) == ("TYX", 2, set(paths))


def test_missing_companion_file_is_rejected(tmp_path):
    paths = save_ome_set(tmp_path, generate_noise((2, 9, 11)), has_companion=True)
    paths[-1].unlink()
    with pytest.raises(BrightcliError, match=r"a\.companion\.ome, which is missing"):
        formats.open_image(paths[0])


def test_closing_a_gzipped_image_closes_its_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr("brightcli.formats.drivers.array_file.MAX_IN_MEMORY_BYTES", 0)
    content = nibabel.Nifti1Image(generate_noise((11, 9, 5)), np.eye(4)).to_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(content))
    handle_count = count_open_handles()
    with use_runtime(Runtime(thread_count=1)), formats.open_image(tmp_path / "a.nii.gz") as image:
        collect_blocks(image.frames[0])
    assert count_open_handles() <= handle_count


def test_file_that_is_modified_while_open_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", generate_noise((9, 11)))
    with formats.open_image(tmp_path / "a.tif") as image:
        tifffile.imwrite(tmp_path / "a.tif", generate_noise((20, 30)))
        with pytest.raises(BrightcliError, match="modified after it was opened"):
            collect_blocks(image.frames[0])


@pytest.mark.parametrize("suffix", [".tif", ".png", ".gif", ".bmp"])
def test_overlay_has_the_stored_palette_indices(tmp_path, suffix):
    indices = generate_noise((9, 11)) % 3
    image = Image.fromarray(indices)
    image.putpalette([255, 255, 255, 255, 0, 0, 0, 0, 0])
    image.save(tmp_path / f"a{suffix}", optimize=False)
    assert_array_equal(read_plane(tmp_path / f"a{suffix}", as_overlay=True), indices, strict=True)
    assert_array_equal(read_plane(tmp_path / f"a{suffix}"), image.convert("RGB"))


def read_compared_blocks(first_path, second_path):
    with formats.open_image(first_path) as first, formats.open_image(second_path) as second:
        return [collect_blocks(frames[0]) for frames in formats.select_compared_frames(first, second)]


def test_alpha_is_a_premultiplied_channel_of_rendered_images(tmp_path):
    image = Image.fromarray(generate_noise((30, 40, 4)))
    image.save(tmp_path / "a.png")
    image.convert("RGB").save(tmp_path / "rgb.png")
    image.convert("RGB").convert("RGBA").save(tmp_path / "opaque.png")
    transparent, opaque = read_compared_blocks(tmp_path / "a.png", tmp_path / "rgb.png")
    assert transparent.valid is None
    assert_array_equal(np.moveaxis(transparent.data[:, 0], 0, -1), image.convert("RGBa"))
    assert_array_equal(np.moveaxis(opaque.data[:, 0], 0, -1), image.convert("RGB").convert("RGBA"))
    assert len(read_compared_blocks(tmp_path / "opaque.png", tmp_path / "rgb.png")[0].data) == 3


def test_alpha_of_a_georeferenced_raster_is_a_validity_mask(tmp_path):
    data = generate_noise((4, 30, 40))
    data[3] = np.where(data[3] > 50, 255, 0)
    path = save_geotiff(tmp_path / "a.tif", data)
    block, _ = read_compared_blocks(path, path)
    assert_array_equal(block.data[:, 0], data[:3])
    assert_array_equal(block.valid[0, 0], data[3] > 0)


def test_two_members_of_one_set_are_not_a_pair(tmp_path):
    paths = save_ome_set(tmp_path, generate_noise((2, 9, 11)), has_companion=False)
    with (
        formats.open_image(paths[0]) as first,
        formats.open_image(paths[1]) as second,
        pytest.raises(BrightcliError, match="parts of one multi-file image"),
    ):
        formats.require_same_grid(first, second)


def test_per_frame_normalization_fits_each_position_separately(tmp_path):
    scenes = generate_noise((2, 1, 40, 50), "f4") * np.float32([1, 5]).reshape(2, 1, 1, 1)
    with tifffile.TiffWriter(tmp_path / "in.ome.tif") as file:
        for scene in scenes:
            file.write(np.concatenate([scene, 0.8 * scene + 3]), metadata={"axes": "TYX"})
    assert not run(["normalize", "--per-frame", str(tmp_path / "in.ome.tif"), "-o", str(tmp_path / "a.tif")])
    for position, scene in enumerate(scenes):
        assert_allclose(tifffile.imread(tmp_path / "a.tif", series=position), [*scene, *scene], atol=0.1)
