"""Block-wise access to images in bounded memory: sources, lazy views, scans, sampling and storage."""

from brightcli.blocks.executor import BlockCollector, Consumer, collect_blocks, map_in_order, scan_blocks
from brightcli.blocks.geometry import Box, Grid, ShapeZYX
from brightcli.blocks.lazy import apply_mask, crop_source, map_blocks, select_channel
from brightcli.blocks.masks import intersect_masks, remove_roundoff
from brightcli.blocks.runtime import Runtime, get_cpu_count, get_runtime, use_runtime
from brightcli.blocks.sampling import sample_patches
from brightcli.blocks.source import (
    Array,
    ArraySource,
    Block,
    Mask,
    Source,
    create_finite_block,
    intersect_valid_masks,
    require_same_shape,
)
from brightcli.blocks.storage import MaterializedSource, RawFile, materialize_source

__all__ = [
    "Array",
    "ArraySource",
    "Block",
    "BlockCollector",
    "Box",
    "Consumer",
    "Grid",
    "Mask",
    "MaterializedSource",
    "RawFile",
    "Runtime",
    "ShapeZYX",
    "Source",
    "apply_mask",
    "collect_blocks",
    "create_finite_block",
    "crop_source",
    "get_cpu_count",
    "get_runtime",
    "intersect_masks",
    "intersect_valid_masks",
    "map_blocks",
    "map_in_order",
    "materialize_source",
    "remove_roundoff",
    "require_same_shape",
    "sample_patches",
    "scan_blocks",
    "select_channel",
    "use_runtime",
]
