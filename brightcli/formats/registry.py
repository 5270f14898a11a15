"""The table of format drivers, and the selection of a driver by file name or content."""

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from brightcli.formats.base import Driver, Extra, StrPath, WriteCapabilities
from brightcli.formats.errors import UnreadableFileError

DRIVERS = (
    Driver(
        name="TIFF",
        module_name="tiff",
        signature=rb"II[*+]\0|MM\0[*+]",
        read_only_suffixes=(".lsm", ".stk"),
        allows_dicom_preamble=True,
        has_multiple_images=True,
        has_file_sets=True,
        # The driver applies GDAL's sidecars itself, because the nodata value affects decoding.
        uses_gdal_sidecars=False,
        benefits_from_prefetch=False,
        write=WriteCapabilities(
            suffixes=(".tif", ".tiff", ".ome.tif", ".ome.tiff", ".btf", ".ome.btf", ".tf8", ".gtif"),
            nodata_kinds="iuf",
            validity_mask="if_input_has_one",
            keeps_spacing=True,
            keeps_geotiff_tags=True,
        ),
    ),
    Driver(
        name="PNG",
        module_name="png",
        signature=rb"\x89PNG",
        uses_gdal_sidecars=True,
        write=WriteCapabilities(
            suffixes=(".png",),
            dtypes=("uint8", "uint16"),
            channel_counts=(1, 3),
            max_side_length=1_000_000,
            supports_stacks=False,
            encodes_in_memory=True,
            quantizes_maps=True,
            nodata_kinds="u",
            validity_mask="always",
        ),
    ),
    Driver(
        name="JPEG",
        module_name="jpeg",
        signature=rb"\xff\xd8\xff",
        is_lossy=True,
        uses_gdal_sidecars=True,
        write=WriteCapabilities(
            suffixes=(".jpg", ".jpeg", ".jpe", ".jfif"),
            dtypes=("uint8",),
            channel_counts=(1, 3),
            max_side_length=65_500,
            supports_stacks=False,
            encodes_in_memory=True,
        ),
    ),
    Driver(
        name="NIfTI",
        module_name="nifti",
        is_selected_by_suffix=True,
        extra=Extra("nifti", "nibabel"),
        has_reversed_axes=True,
        resampling_tool="nibabel.processing.resample_from_to",
        write=WriteCapabilities(suffixes=(".nii", ".nii.gz"), keeps_spacing=True),
    ),
    Driver(
        name="FITS",
        module_name="fits",
        signature=rb"SIMPLE  =",
        read_only_suffixes=(".fits.fz", ".fit.fz", ".fz"),
        is_selected_by_suffix=True,
        has_multiple_images=True,
        extra=Extra("fits", "astropy"),
        has_reversed_axes=True,
        resampling_tool="reproject.reproject_interp",
        write=WriteCapabilities(
            suffixes=(".fits", ".fit", ".fts", ".fits.gz", ".fit.gz", ".fts.gz"), nodata_kinds="iu"
        ),
    ),
    Driver(
        name="JPEG 2000",
        module_name="jpeg2000",
        signature=rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
        read_only_suffixes=(".jp2", ".j2k", ".j2c", ".jpx", ".jpf"),
        uses_gdal_sidecars=True,
    ),
    Driver(
        name="PNM",
        module_name="pnm",
        signature=rb"P[1-6fF]",
        read_only_suffixes=(".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
    ),
    Driver(
        name="BMP",
        module_name="scikit_image",
        signature=rb"BM",
        read_only_suffixes=(".bmp",),
        uses_gdal_sidecars=True,
    ),
    Driver(
        name="GIF",
        module_name="scikit_image",
        signature=rb"GIF8",
        read_only_suffixes=(".gif",),
        uses_gdal_sidecars=True,
    ),
    Driver(
        name="WebP",
        module_name="scikit_image",
        signature=rb"RIFF....WEBP",
        read_only_suffixes=(".webp",),
        is_lossy=True,
    ),
)
# A series is a directory, so neither a suffix nor a signature selects this driver.
DICOM_DRIVER = Driver(
    name="DICOM",
    module_name="dicom",
    extra=Extra("dicom", "pydicom"),
    has_reversed_axes=True,
    resampling_tool="nibabel.processing.resample_from_to",
)
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
DRIVERS_BY_SUFFIX = {suffix: driver for driver in DRIVERS for suffix in driver.suffixes}
# The name of the format for each lowercase suffix that can be written.
WRITABLE_FORMATS = {suffix: driver.name for driver in DRIVERS for suffix in driver.writable_suffixes}


class UnsupportedFormat(NamedTuple):
    """An image format that has no driver, with a command that converts it."""

    name: str
    conversion_command: str


_GDAL_COMMAND = "gdal_translate IN out.tif"
_NIBABEL_COMMAND = "nib-convert IN out.nii.gz"
UNSUPPORTED_FORMATS = {
    suffix: UnsupportedFormat(name, command)
    for name, command, suffixes in (
        ("camera raw", "dcraw -4 -T IN", ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .rw2 .srw"),
        ("ENVI", _GDAL_COMMAND, ".bil .bip .bsq .envi"),
        ("ENVI, Erdas or Analyze", f"{_GDAL_COMMAND} or {_NIBABEL_COMMAND}", ".img .hdr"),
        ("NetCDF or HDF", _GDAL_COMMAND, ".nc .hdf .h5 .hdf5"),
        ("GIS raster", _GDAL_COMMAND, ".vrt .ecw .sid .ntf .grib .grb"),
        ("FreeSurfer or MINC", _NIBABEL_COMMAND, ".mgz .mgh .mnc"),
        ("NRRD or MetaImage", "c3d IN -o out.nii.gz", ".nrrd .nhdr .mha .mhd"),
        ("microscope vendor", "bfconvert IN out.ome.tif", ".czi .nd2 .lif .oib .oir .vsi .ims"),
        ("HEIF or AVIF", "magick IN out.png", ".heic .heif .avif"),
        ("Radiance HDR", "magick IN -define quantum:format=floating-point out.tif", ".rgbe"),
        ("OpenEXR, Photoshop or JPEG XL", "magick IN out.tif", ".exr .psd .jxl"),
    )
    for suffix in suffixes.split()
}
_SELECTOR_PATTERN = re.compile(r"(?P<file>.+)\[(?P<selector>[^][]+)\]")
_RADIANCE_SIGNATURES = (b"#?RADIANCE", b"#?RGBE")
_DICOM_PREAMBLE_BYTES = 128
_DICOM_SIGNATURE = b"DICM"


def split_selector(name: StrPath) -> tuple[Path, str | None]:
    """Return the file and the selector of a name such as `a.fits[2]`, `a.fits[SCI,2]` or `a.ome.tif[1]`.

    The selector is None if the name has none, or if a file has that exact name.
    """
    path = Path(name)
    match = _SELECTOR_PATTERN.fullmatch(path.name)
    if match and get_suffix(match["file"]) in DRIVERS_BY_SUFFIX and not os.path.lexists(path):
        return path.with_name(match["file"]), match["selector"]
    return path, None


def split_name(path: StrPath) -> tuple[str, str]:
    """Return the stem and suffix of `path` in their original case. `.nii.gz` or `.ome.tif` is one suffix.

    A selector becomes part of the stem, so that the images of one file have different output names:
    `a.fits[SCI,2]` gives ("a_SCI_2", ".fits").
    """
    file_path, selector = split_selector(path)
    stem, suffix = _split_suffix(file_path)
    return "_".join([stem, *re.findall(r"\w+", selector or "")]), suffix


def get_suffix(path: StrPath) -> str:
    """Return the suffix of the file `path`, as `split_name` defines it, in lowercase."""
    return _split_suffix(Path(path))[1].lower()


def _split_suffix(path: Path) -> tuple[str, str]:
    double_suffix = "".join(path.suffixes[-2:])
    suffix = double_suffix if double_suffix.lower() in DRIVERS_BY_SUFFIX else path.suffix
    return path.name.removesuffix(suffix), suffix


def is_image_name(path: StrPath) -> bool:
    """Return whether `path` has the name of an image, in a supported or an unsupported format.

    Hidden files are excluded, as are `.hdr` files, which accompany an image. A selector is allowed.
    """
    suffix = get_suffix(split_selector(path)[0])
    if Path(path).name.startswith(".") or suffix == ".hdr":
        return False
    return suffix in DRIVERS_BY_SUFFIX or suffix in UNSUPPORTED_FORMATS or suffix in DICOM_SUFFIXES


def detect_driver(path: Path) -> Driver:
    """Return the driver that reads `path`. Its signature takes precedence, since suffixes are often wrong.

    Raises:
        UnreadableFileError: `path` is not a regular file in a supported format.
        OSError: `path` cannot be read.
    """
    prefix = _read_prefix(path)
    suffix = get_suffix(path)
    suffix_driver = DRIVERS_BY_SUFFIX.get(suffix)
    if suffix_driver and suffix_driver.is_selected_by_suffix:
        return suffix_driver
    if prefix.startswith(_RADIANCE_SIGNATURES):
        raise create_unsupported_format_error(".rgbe")
    if suffix in UNSUPPORTED_FORMATS:
        raise create_unsupported_format_error(suffix)
    is_dicom = suffix in DICOM_SUFFIXES or prefix[_DICOM_PREAMBLE_BYTES:] == _DICOM_SIGNATURE
    if is_dicom and not (suffix_driver and suffix_driver.allows_dicom_preamble):
        raise UnreadableFileError(
            "DICOM is read as a series; specify a directory of its slices, or convert it with dcm2niix"
        )
    for driver in DRIVERS:
        if driver.signature and re.match(driver.signature, prefix, re.DOTALL):
            return driver
    if suffix_driver:
        raise UnreadableFileError(f"not a {suffix_driver.name} file, or its header is damaged")
    if path.with_suffix(".hdr").is_file() or Path(f"{path}.hdr").is_file():
        raise create_unsupported_format_error(".envi")
    format_names = ", ".join(driver.name for driver in DRIVERS)
    raise UnreadableFileError(f"not an image in a supported format ({format_names}); convert it to TIFF")


def has_dicom_signature(path: Path) -> bool:
    """Return whether the file `path` starts as DICOM files do. Raise `OSError` if it cannot be read."""
    with path.open("rb") as file:
        file.seek(_DICOM_PREAMBLE_BYTES)
        return file.read(len(_DICOM_SIGNATURE)) == _DICOM_SIGNATURE


def create_unsupported_format_error(suffix: str) -> UnreadableFileError:
    """Return the error for the format that has `suffix` in `UNSUPPORTED_FORMATS`."""
    name, command = UNSUPPORTED_FORMATS[suffix]
    return UnreadableFileError(f"{name} files are not supported; convert it first, for example: {command}")


def _read_prefix(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):
        raise UnreadableFileError("is a directory, not an image" if path.is_dir() else "not a regular file")
    with path.open("rb") as file:
        prefix = file.read(_DICOM_PREAMBLE_BYTES + len(_DICOM_SIGNATURE))
    if not prefix:
        raise UnreadableFileError("the file is empty")
    return prefix
