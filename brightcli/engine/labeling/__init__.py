"""Connected-component labeling of a thresholded p-value map, block by block in bounded memory."""

from brightcli.engine.labeling.components import ChangeReader, find_regions
from brightcli.engine.labeling.regions import RegionProperties, Regions

__all__ = ["ChangeReader", "RegionProperties", "Regions", "find_regions"]
