"""The georeference of a raster as GDAL reads it, and the GeoTIFF tags that store it in an output.

GDAL never opens the user's file. It reads an in-memory copy of the georeference, so that the result depends
neither on GDAL's codecs nor on the file's name.
"""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from uuid import uuid4

import numpy as np

from brightcli.formats.metadata import Metadata, TiffTag

# ModelPixelScale, ModelTiepoint, ModelTransformation, the three GeoKey tags, and RPCCoefficient.
_TAG_DTYPES = {33550: "d", 33922: "d", 34264: "d", 34735: "H", 34736: "d", 34737: "s", 50844: "d"}
GEOTIFF_TAGS = tuple(_TAG_DTYPES)


def read_geotiff_tags(page: Any) -> tuple[TiffTag, ...]:
    """Return the GeoTIFF tags of a `tifffile.TiffPage`."""
    return tuple(_create_tag(code, page.tags.valueof(code)) for code in _TAG_DTYPES if code in page.tags)


def apply_georeference(metadata: Metadata, shape: tuple[int, int], sidecars: Mapping[str, bytes]) -> None:
    """Set the georeference, the spacing and the GeoTIFF tags of `metadata`, if the file has a georeference.

    Args:
        metadata: Has the file's own georeference, if any, in `geotiff_tags` or `georeferenced_jp2`.
        shape: The (Y, X) of the image.
        sidecars: The content of each sidecar file that has a georeference, by its suffix for GDAL.
    """
    if not (metadata.geotiff_tags or metadata.georeferenced_jp2 or sidecars):
        return
    from brightcli.spatial.ground import GroundGeoreference

    if jp2_path := metadata.georeferenced_jp2:
        content, driver_name = jp2_path.read_bytes(), "JP2OpenJPEG"
    else:
        content, driver_name = _encode_tags(metadata.geotiff_tags), "GTiff"
    with _open_dataset(content, driver_name, sidecars) as dataset:
        if jp2_path or sidecars:
            metadata.geotiff_tags = _convert_to_tags(dataset)
        if dataset.transform.is_identity and not (dataset.gcps[0] or dataset.rpcs):
            return
        try:
            if dataset.transform.is_degenerate or not np.isfinite(dataset.transform).all():
                raise ValueError("the geotransform is not invertible")
            georeference = GroundGeoreference(dataset, shape)
            georeference.pixel_to_world(np.zeros((1, 3)))
        except Exception as error:  # rasterio has no public base class for GDAL's errors
            metadata.warnings.append(f"the georeference is invalid and is ignored: {error}")
            return
    metadata.georeference = georeference
    metadata.spacing, metadata.spacing_warning = georeference.spacing, georeference.spacing_warning


@contextmanager
def _open_dataset(content: bytes, driver_name: str, sidecars: Mapping[str, bytes]) -> Iterator[Any]:
    import rasterio

    directory_name = uuid4().hex
    with ExitStack() as resources:
        resources.enter_context(rasterio.Env())
        resources.enter_context(warnings.catch_warnings(action="ignore"))
        file, *_ = [
            resources.enter_context(
                rasterio.MemoryFile(data, dirname=directory_name, filename=f"image{suffix}")
            )
            for suffix, data in {"": content, **sidecars}.items()
        ]
        yield resources.enter_context(file.open(driver=driver_name))


def _encode_tags(tags: Sequence[TiffTag]) -> bytes:
    """Return a TIFF file of one pixel that has `tags`."""
    import tifffile

    buffer = io.BytesIO()
    tifffile.imwrite(buffer, np.zeros((1, 1), np.uint8), extratags=tags, metadata=None)
    return buffer.getvalue()


def _convert_to_tags(dataset: Any) -> tuple[TiffTag, ...]:
    """Return the tags with which GDAL writes the georeference of `dataset`."""
    import rasterio
    import tifffile

    profile = {"crs": dataset.crs, "rpcs": dataset.rpcs}
    if not dataset.transform.is_identity:
        profile["transform"] = dataset.transform
    elif dataset.gcps[0]:
        profile["gcps"], profile["crs"] = dataset.gcps[0], dataset.gcps[1] or rasterio.CRS()
    # A projection that has no GeoTIFF code is stored as ESRI's WKT.
    for flavor in ("STANDARD", "ESRI_PE"):
        with rasterio.Env(GDAL_PAM_ENABLED=False), rasterio.MemoryFile() as file:
            file.open("GTiff", 1, 1, 1, dtype="uint8", geotiff_keys_flavor=flavor, **profile).close()
            with tifffile.TiffFile(io.BytesIO(file.read())) as tiff, file.open() as written:
                tags = read_geotiff_tags(tiff.pages.first)
                if not profile["crs"] or written.crs or written.gcps[1]:
                    break
    return tags


def _create_tag(code: int, value: Any) -> TiffTag:
    if _TAG_DTYPES[code] == "s":
        return TiffTag(code, "s", 0, value.encode() if isinstance(value, str) else value)
    numbers = np.ravel(value).tolist()
    return TiffTag(code, _TAG_DTYPES[code], len(numbers), numbers)
