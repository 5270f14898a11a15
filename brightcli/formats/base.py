"""The declaration of a format driver: how its files are recognized, and what they can store."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from brightcli.blocks.storage import InputFile
from brightcli.errors import BrightcliError
from brightcli.formats.errors import UnreadableFileError
from brightcli.formats.metadata import Metadata
from brightcli.formats.raster import Raster
from brightcli.structures import internal_dataclass

type StrPath = str | Path

_MAX_LISTED_SELECTOR_COUNT = 8


class ReadRequest(NamedTuple):
    """The argument of a driver's `open_raster`.

    Attributes:
        path: The file to open.
        resources: Closed with the image. The driver registers here each file that it keeps open.
        as_map: Whether the caller expects a p-value map.
        as_overlay: Whether palette indices and values of under 8 bits are read as they are stored.
        selector: The text that selects one image of the file, if the driver `has_multiple_images`.
    """

    path: Path
    resources: ExitStack
    as_map: bool = False
    as_overlay: bool = False
    selector: str | None = None

    def open_input_file(self) -> InputFile:
        """Return `path` as a file for concurrent reads, which `resources` closes."""
        return self.resources.enter_context(closing(InputFile(self.path)))

    def create_selection_error(self, selectors: Sequence[str]) -> UnreadableFileError:
        """Return the error for a `selector` that does not identify one of the images with `selectors`."""
        cause = f"the file has {len(selectors)} images"
        if self.selector is not None:
            cause = f"[{self.selector}] does not identify one image"
        choices = ", ".join(f"[{selector}]" for selector in selectors[:_MAX_LISTED_SELECTOR_COUNT])
        if len(selectors) > _MAX_LISTED_SELECTOR_COUNT:
            choices += f", ..., [{selectors[-1]}]"
        return UnreadableFileError(f"{cause}; select one of {choices}, as in '{self.path}[{selectors[0]}]'")


class Extra(NamedTuple):
    """An optional dependency: the `module` that `pip install 'brightcli[name]'` provides."""

    name: str
    module: str


@internal_dataclass
class WriteCapabilities:
    """What an output in one format can store. None means that the format sets no limit.

    Attributes:
        suffixes: The lowercase suffixes that can be written. The first is the default.
        dtypes: The names of the supported data types of an output of kind "image".
        channel_counts: The supported channel counts.
        max_side_length: The maximum pixel count along an axis.
        supports_stacks: Whether a file can store a volume or a time series.
        encodes_in_memory: Whether the writer holds the full image, so that the memory limit applies.
        quantizes_maps: Whether p-values are rounded to integer levels.
        nodata_kinds: The NumPy dtype kinds for which a file can record a nodata value.
        validity_mask: When a 2-D integer image without a nodata value gets an alpha channel or a mask,
            instead of a new nodata value.
        keeps_spacing: Whether a file records the pixel size.
        keeps_geotiff_tags: Whether a file records a georeference that consists of GeoTIFF tags.
            Any other georeference is kept only by the format from which it was read.
    """

    suffixes: tuple[str, ...]
    dtypes: tuple[str, ...] | None = None
    channel_counts: tuple[int, ...] | None = None
    max_side_length: int | None = None
    supports_stacks: bool = True
    encodes_in_memory: bool = False
    quantizes_maps: bool = False
    nodata_kinds: str = ""
    validity_mask: Literal["never", "if_input_has_one", "always"] = "never"
    keeps_spacing: bool = False
    keeps_geotiff_tags: bool = False


@internal_dataclass
class Driver:
    """A file format and its capabilities. The implementation is imported on first use.

    Attributes:
        name: The name of the format in messages.
        module_name: The module of `brightcli.formats.drivers` that implements the format. It defines
            `open_raster(ReadRequest) -> (Raster, Metadata)` and, if `write` is set, a `FormatWriter`
            subclass named `Writer`.
        write: The capabilities of outputs, or None for a read-only format.
        read_only_suffixes: The lowercase suffixes that can be read but not written.
        signature: A regular expression that matches the first bytes of a file.
        is_selected_by_suffix: Whether the suffix alone selects the driver, because a gzipped file has no
            signature of its format.
        allows_dicom_preamble: Whether a valid file may also be a DICOM file.
        has_multiple_images: Whether a file may have several images, so that its name accepts a selector.
        has_file_sets: Whether an image may span several files. The module then defines
            `list_set_files(Path) -> list[Path]`.
        extra: The optional dependency that the driver needs.
        is_lossy: Whether files are usually encoded with loss.
        uses_gdal_sidecars: Whether `open_image` applies `.aux.xml` and world files.
        has_reversed_axes: Whether the format's convention lists axes fastest first, as in XYZ.
        benefits_from_prefetch: Whether the first read may decode or decompress the full image.
        resampling_tool: The tool that error messages recommend for resampling a georeferenced file.
    """

    name: str
    module_name: str
    write: WriteCapabilities | None = None
    read_only_suffixes: tuple[str, ...] = ()
    signature: bytes | None = None
    is_selected_by_suffix: bool = False
    allows_dicom_preamble: bool = False
    has_multiple_images: bool = False
    has_file_sets: bool = False
    extra: Extra | None = None
    is_lossy: bool = False
    uses_gdal_sidecars: bool = False
    has_reversed_axes: bool = False
    benefits_from_prefetch: bool = True
    resampling_tool: str = "gdalwarp, or rio warp --like"

    @property
    def writable_suffixes(self) -> tuple[str, ...]:
        """The lowercase suffixes that can be written."""
        return self.write.suffixes if self.write else ()

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The lowercase suffixes that can be read."""
        return self.writable_suffixes + self.read_only_suffixes

    def require_extra(self, file_name: str) -> None:
        """Raise `BrightcliError` about `file_name` if the optional dependency is not installed."""
        if self.extra and find_spec(self.extra.module) is None:
            raise BrightcliError(
                f"{self.name} needs {self.extra.module}; run: pip install 'brightcli[{self.extra.name}]'",
                file_name,
            )

    def load_module(self) -> ModuleType:
        """Import and return the module that implements the format."""
        return import_module(f"brightcli.formats.drivers.{self.module_name}")

    def open_raster(self, request: ReadRequest) -> tuple[Raster, Metadata]:
        """Parse the header of `request.path`, and return its lazily read pixels and its metadata."""
        self.require_extra(str(request.path))
        opened: tuple[Raster, Metadata] = self.load_module().open_raster(request)
        return opened
