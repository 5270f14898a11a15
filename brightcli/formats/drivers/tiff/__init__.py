"""TIFF, with its GeoTIFF, ImageJ and OME dialects."""

from brightcli.formats.drivers.tiff.ome import list_set_files
from brightcli.formats.drivers.tiff.reader import open_raster
from brightcli.formats.drivers.tiff.writer import Writer

__all__ = ["Writer", "list_set_files", "open_raster"]
