"""The specification of an output, and its validation against the capabilities of its format."""

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from brightcli.errors import BrightcliError
from brightcli.formats.base import Driver, StrPath, WriteCapabilities
from brightcli.formats.image import Image
from brightcli.formats.limits import is_over_memory_limit
from brightcli.formats.registry import DRIVERS, DRIVERS_BY_SUFFIX, get_suffix
from brightcli.spatial.georeference import VolumeGeoreference
from brightcli.structures import internal_dataclass

# An "image" is a version of its input and keeps its metadata. The other kinds keep only its geometry.
# A "difference" is float32 with any number of channels, and NaN at invalid pixels.
type OutputKind = Literal["image", "difference", "map", "mask", "labels"]

# The suffix of the format that can store any output.
_FALLBACK_SUFFIX = ".tif"
_DEFAULT_DTYPES = {"difference": np.float32, "map": np.float32, "mask": np.uint8, "labels": np.uint32}


@internal_dataclass
class OutputSpec:
    """An output that its format can store.

    Attributes:
        name: The final path, whose suffix selects the format.
        driver: The format.
        capabilities: What the format can store.
        kind: The meaning of the values.
        like: The input whose grid and metadata the output inherits.
        dtype: The data type of the blocks.
        channel_count: The number of channels, without alpha.
        frame_count: The number of time points.
    """

    name: str
    driver: Driver
    capabilities: WriteCapabilities
    kind: OutputKind
    like: Image
    dtype: np.dtype[Any]
    channel_count: int
    frame_count: int

    @property
    def suffix(self) -> str:
        """The lowercase suffix of `name`."""
        return get_suffix(self.name)

    @property
    def is_2d(self) -> bool:
        """Whether the output has one frame of one plane."""
        return self.frame_count == 1 and self.like.spatial_shape[0] == 1

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The input's channel names, some of which may be empty, or () if the output does not keep them."""
        names = self.like.metadata.channel_names
        if self.kind != "image" or self.channel_count != self.like.channel_count or not any(names.values()):
            return ()
        return tuple(names.get(channel, "") for channel in range(self.channel_count))

    @property
    def byte_count(self) -> int:
        """The uncompressed size of the pixels."""
        value_count = self.frame_count * self.channel_count * math.prod(self.like.spatial_shape)
        return value_count * self.dtype.itemsize


def create_output_spec(
    path: StrPath,
    kind: OutputKind,
    like: Image,
    dtype: DTypeLike | None = None,
    channel_count: int | None = None,
    frame_count: int | None = None,
) -> OutputSpec:
    """Return the validated specification of an output. See `check_output` for arguments and errors."""
    name = str(path)
    driver, capabilities = _select_driver(name, kind)
    spec = OutputSpec(
        name,
        driver,
        capabilities,
        kind,
        like,
        np.dtype(_DEFAULT_DTYPES.get(kind, like.dtype) if dtype is None else dtype),
        channel_count or (like.channel_count if kind in ("image", "difference") else 1),
        frame_count or len(like.frames),
    )
    if message := _describe_exceeded_capability(spec):
        raise BrightcliError(message, name)
    driver.require_extra(name)
    return spec


def check_output(
    path: StrPath,
    kind: OutputKind,
    like: Image,
    *,
    dtype: DTypeLike | None = None,
    channel_count: int | None = None,
    frame_count: int | None = None,
) -> list[str]:
    """Validate an output before it is computed, and return warnings about metadata that it would lose.

    Args:
        path: The final path, whose suffix selects the format.
        kind: The meaning of the values.
        like: The input whose grid and metadata the output inherits.
        dtype: By default, that of `like` for an image, float32 for a difference or a map, uint8 for a
            mask and uint32 for labels.
        channel_count: By default, that of `like` for an image or a difference, and otherwise 1.
        frame_count: By default, that of `like`.

    Raises:
        BrightcliError: The format cannot store the output, or its optional dependency is not installed.
    """
    spec = create_output_spec(path, kind, like, dtype, channel_count, frame_count)
    prefix = f"{path}: {spec.driver.name} cannot keep the"
    if like.georeference and spec.driver is not (required_driver := _find_georeference_driver(like)):
        return [f"{prefix} coordinates of {like.name}; use {required_driver.name}"]
    if like.spacing and not spec.capabilities.keeps_spacing:
        return [f"{prefix} pixel size of {like.name}; use TIFF"]
    return []


def select_output_suffix(suffix: str, kind: OutputKind) -> str:
    """Return the default suffix for an output that is derived from an input with `suffix`.

    The result has the input's format if that can store an output of `kind` without loss, and is ".tif"
    otherwise.
    """
    driver = DRIVERS_BY_SUFFIX.get(suffix.lower())
    if driver is None or driver.write is None:
        return _FALLBACK_SUFFIX
    if suffix.lower() not in driver.write.suffixes:
        return driver.write.suffixes[0]
    is_quantized = kind in ("map", "difference") and driver.write.quantizes_maps
    if is_quantized or (kind != "image" and driver.is_lossy):
        return _FALLBACK_SUFFIX
    return suffix


def _select_driver(name: str, kind: OutputKind) -> tuple[Driver, WriteCapabilities]:
    suffix = get_suffix(name)
    driver = DRIVERS_BY_SUFFIX.get(suffix)
    if driver and driver.is_lossy and kind != "image":
        alternatives = ".tif" if kind == "difference" else ".tif or .png"
        raise BrightcliError(
            f"{driver.name} is lossy and would corrupt a {_describe_kind(kind)}; use {alternatives}", name
        )
    if driver is None or driver.write is None or suffix not in driver.write.suffixes:
        cause = f"{suffix} files cannot be written" if suffix else "the name has no suffix"
        alternatives = ".tif, .png, .nii.gz" + (", .fits or .jpg" if kind == "image" else " or .fits")
        raise BrightcliError(f"{cause}; use {alternatives}", name)
    return driver, driver.write


def _describe_exceeded_capability(spec: OutputSpec) -> str | None:
    capabilities, format_name = spec.capabilities, spec.driver.name
    if not capabilities.supports_stacks and not spec.is_2d:
        return f"{format_name} cannot store a {'time series' if spec.frame_count > 1 else 'volume'}; use .tif"
    if capabilities.channel_counts and spec.channel_count not in capabilities.channel_counts:
        return f"{format_name} cannot store {spec.channel_count} channels; use .tif"
    if spec.kind == "difference" and capabilities.dtypes and spec.dtype.name not in capabilities.dtypes:
        return f"{format_name} cannot store a difference, which is {spec.dtype.name}; use .tif"
    if spec.kind == "image" and capabilities.dtypes and spec.dtype.name not in capabilities.dtypes:
        dtypes = " or ".join(capabilities.dtypes)
        return f"{format_name} stores {dtypes}, not {spec.dtype.name}; use .tif, or --dtype"
    too_large = f"the {_describe_kind(spec.kind)} is too large for {format_name}"
    if capabilities.max_side_length and max(spec.like.spatial_shape) > capabilities.max_side_length:
        return f"{too_large}, whose limit is {capabilities.max_side_length:,} pixels per axis; use .tif"
    if capabilities.encodes_in_memory and is_over_memory_limit(spec.byte_count):
        return f"{too_large}, which is encoded in memory; use .tif"
    return None


def _find_georeference_driver(image: Image) -> Driver:
    """Return the format that can store the georeference of `image`."""
    if image.metadata.geotiff_tags:
        return next(driver for driver in DRIVERS if driver.write and driver.write.keeps_geotiff_tags)
    return DRIVERS_BY_SUFFIX[".nii"] if isinstance(image.georeference, VolumeGeoreference) else image.driver


def _describe_kind(kind: OutputKind) -> str:
    return "label image" if kind == "labels" else kind
