"""Storage for each block's runs, so that the mask, labels and properties never read the map again."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from brightcli.blocks import Array, Box, Grid
from brightcli.blocks.storage import RecordSpool

MAX_IN_MEMORY_BYTES = 16 << 20


class BlockIndexEntry(NamedTuple):
    """The location of one block's runs in the store, and the global indices of its components."""

    box: Box
    file_offset: int
    byte_count: int
    components: slice


class RunStore:
    """The runs of each nonempty block of `grid`. Iteration yields index entries in insertion order.

    Above `max_in_memory_bytes`, the runs move to an anonymous file in the runtime's temporary directory,
    which is closed when the store is garbage collected.
    """

    def __init__(self, grid: Grid, dtype: np.dtype[np.void], max_in_memory_bytes: int) -> None:
        self.spatial_shape = grid.spatial_shape
        self.dtype = dtype
        self.component_count = 0
        self._block_shape = grid.step
        self._entries: dict[tuple[int, ...], BlockIndexEntry] = {}
        self._spool = RecordSpool(dtype, max_in_memory_bytes)

    def __iter__(self) -> Iterator[BlockIndexEntry]:
        return iter(self._entries.values())

    def add_block(self, box: Box, runs: Array, component_count: int) -> None:
        """Append the runs of the block `box`. Not thread-safe, and not allowed after `load_runs`."""
        components = slice(self.component_count, self.component_count + component_count)
        self._entries[box.start] = BlockIndexEntry(
            box, self._spool.append_records(runs), runs.nbytes, components
        )
        self.component_count = components.stop

    def find_overlapping_entries(self, box: Box) -> list[BlockIndexEntry]:
        """Return the entries of the nonempty blocks that intersect `box`."""
        intervals = zip(box.start, box.stop, self._block_shape, strict=True)
        origins = product(*(range(start - start % step, stop, step) for start, stop, step in intervals))
        return [self._entries[origin] for origin in origins if origin in self._entries]

    def load_runs(self, entry: BlockIndexEntry) -> Array:
        """Return one block's runs as a read-only array. Thread-safe."""
        return self._spool.read_records(entry.file_offset, entry.byte_count)
