import threading
import time

import numpy as np
import pytest

from brightcli.blocks import ArraySource, Consumer, Runtime, map_in_order, scan_blocks, use_runtime
from brightcli.blocks.executor import MIN_PARALLEL_TASK_SECONDS

# One call of this duration makes the executor start its threads.
SLOW_TASK_SECONDS = 20 * MIN_PARALLEL_TASK_SECONDS
TIMEOUT_SECONDS = 30


class ReorderingConsumer(Consumer):
    """Blocks on the second box until the third is done, which requires two concurrent threads."""

    def start(self, grid):
        self.boxes = list(grid)
        self.third_block_done = threading.Event()
        self.processed_indices, self.merged_indices = [], []
        self.merging_threads = set()

    def process_block(self, box, block):
        index = self.boxes.index(box)
        if index == 0:
            time.sleep(SLOW_TASK_SECONDS)
        if index == 1:
            assert self.third_block_done.wait(TIMEOUT_SECONDS)
        self.processed_indices.append(index)
        if index == 2:
            self.third_block_done.set()
        return index

    def merge_result(self, index):
        self.merged_indices.append(index)
        self.merging_threads.add(threading.current_thread())


def test_blocks_are_processed_concurrently_and_merged_in_grid_order():
    source = ArraySource(np.broadcast_to(np.uint8(0), (1, 1, 2048, 2048)))
    consumer, progress_reports = ReorderingConsumer(), []
    with use_runtime(Runtime(thread_count=3, progress=lambda *report: progress_reports.append(report))):
        scan_blocks(source, consumer, label="testing")
    assert len(consumer.boxes) > 8
    assert consumer.processed_indices.index(2) < consumer.processed_indices.index(1)
    assert consumer.merged_indices == list(range(len(consumer.boxes)))
    assert consumer.merging_threads == {threading.current_thread()}
    assert progress_reports[-1] == ("testing", 2048 * 2048, 2048 * 2048)


def test_worker_exception_propagates_and_stops_reading_items():
    def process_item(index):
        time.sleep(SLOW_TASK_SECONDS)
        if index == 3:
            raise OSError(f"injected failure in {threading.current_thread().name}")

    items = iter(range(1000))
    with use_runtime(Runtime(thread_count=3)), pytest.raises(OSError, match="in ThreadPoolExecutor"):
        list(map_in_order(process_item, items))
    assert next(items) <= 10
