"""The scan loop: blocks are processed in parallel and merged in order, with few of them in memory."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from brightcli.blocks.geometry import BLOCK_VALUE_COUNT, Box, Grid, to_shape_zyx
from brightcli.blocks.runtime import get_runtime
from brightcli.blocks.source import Block, Mask, Source

# On shorter tasks, contention for the GIL costs more than parallelism gains.
MIN_PARALLEL_TASK_SECONDS = 0.00035


class Consumer[Result]:
    """A map-reduce computation over the blocks of a scan. `Result` is the partial result of one block."""

    def start(self, grid: Grid) -> None:
        """Prepare for a scan over `grid`. Called once, before the first block."""

    def process_block(self, box: Box, block: Block, /, *others: Block) -> Result:
        """Return the partial result for `box`, given one block per source. Must be thread-safe."""
        raise NotImplementedError

    def merge_result(self, result: Result, /) -> None:
        """Accumulate a partial result. Called on the thread that started the scan, in grid order."""


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], memory_intensive: bool = False
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, using the threads of the current runtime.

    At most about two results per thread are computed ahead of the caller. Threads start only once the
    calls have proved slow enough to benefit. An exception in `function` propagates to the caller.

    Args:
        function: A thread-safe function.
        items: Its arguments, which are consumed lazily.
        memory_intensive: Whether each call needs much memory, in which case fewer threads are used.
    """
    _prepare_allocator()
    thread_count = get_runtime().thread_count
    if memory_intensive:
        thread_count = max(thread_count // 2, min(thread_count, 2))
    remaining_items = iter(items)
    if thread_count > 1 and not memory_intensive:
        yield from _map_while_fast(function, remaining_items)
    next_items = list(islice(remaining_items, 2))
    if thread_count == 1 or len(next_items) < 2:
        yield from map(function, chain(next_items, remaining_items))
        return
    pool = ThreadPoolExecutor(thread_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(next_items, remaining_items):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _prepare_allocator() -> None:
    """Allocate and free one large array, once per process.

    This raises glibc's dynamic mmap and trim thresholds, so that blocks reuse resident pages. Otherwise
    page faults cost more than the arithmetic.
    """
    np.empty(24 << 20, np.uint8)


def _map_while_fast[Item, Result](
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Iterator[Result]:
    """Map `items` on the calling thread until the calls consistently exceed `MIN_PARALLEL_TASK_SECONDS`."""
    excess_seconds = 0.0
    for item in items:
        start_time = time.perf_counter()
        result = function(item)
        elapsed_seconds = time.perf_counter() - start_time
        excess_seconds = max(excess_seconds + elapsed_seconds - MIN_PARALLEL_TASK_SECONDS, 0)
        yield result
        if excess_seconds > 10 * MIN_PARALLEL_TASK_SECONDS:
            return


def scan_blocks(
    sources: Source | Sequence[Source], *consumers: Consumer[Any], label: str = "working"
) -> None:
    """Read `sources` once, block by block, and pass each block to every consumer.

    Args:
        sources: One or more images of the same spatial shape.
        consumers: Each receives one block per source, in the order of `sources`.
        label: The name of the scan in progress reports.
    """
    inputs = [sources] if isinstance(sources, Source) else sources
    halo = to_shape_zyx(max(source.halo[axis] for source in inputs) for axis in range(3))
    channel_count = max(source.working_channel_count for source in inputs)
    grid = Grid.plan(inputs[0].spatial_shape, channel_count, halo)
    for consumer in consumers:
        consumer.start(grid)

    def process_box(box: Box) -> tuple[int, list[Any]]:
        blocks = [source.read(box) for source in inputs]
        return box.size, [consumer.process_block(box, *blocks) for consumer in consumers]

    report_progress, processed_count = get_runtime().progress, 0
    memory_intensive = math.prod(grid.step) * channel_count > 2 * BLOCK_VALUE_COUNT
    for pixel_count, results in map_in_order(process_box, grid, memory_intensive):
        for consumer, result in zip(consumers, results, strict=True):
            consumer.merge_result(result)
        processed_count += pixel_count
        if report_progress:
            report_progress(label, processed_count, inputs[0].pixel_count)


class BlockCollector(Consumer[tuple[Box, Mask | None]]):
    """Assembles blocks of the first source, which must tile `box`, into the in-memory `block`."""

    def __init__(self, channel_count: int, box: Box, dtype: DTypeLike) -> None:
        self._box = box
        self.block = Block(np.empty((channel_count, *box.shape), dtype))

    def process_block(self, box: Box, block: Block, /, *others: Block) -> tuple[Box, Mask | None]:
        self.block.data[box.get_relative_slices(self._box)] = block.data
        return box, block.valid

    def merge_result(self, result: tuple[Box, Mask | None], /) -> None:
        box, block_valid = result
        if block_valid is None:
            return
        data, valid = self.block
        if valid is None:
            valid = np.ones((len(block_valid), *self._box.shape), bool)
        elif len(valid) < len(block_valid):
            valid = valid.repeat(len(block_valid), axis=0)
        valid[box.get_relative_slices(self._box)] = block_valid
        self.block = Block(data, valid)


def collect_blocks(source: Source, *consumers: Consumer[Any]) -> Block:
    """Return all of `source` as one block in memory. `consumers` take part in the same scan."""
    collector = BlockCollector(source.channel_count, Box.from_shape(source.spatial_shape), source.dtype)
    scan_blocks(source, collector, *consumers)
    return collector.block
