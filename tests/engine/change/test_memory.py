"""The arrays of a block are freed as soon as it has been processed."""

import gc

import brightcli
from brightcli.engine.change.pair_block import PairBlock
from tests.support.cli import generate_pair


def test_blocks_are_freed_without_garbage_collection():
    gc.collect()
    gc.disable()
    try:
        brightcli.detect(*generate_pair(), difference=True)
        block_count = sum(type(item) is PairBlock for item in gc.get_objects())
    finally:
        gc.enable()
    assert block_count == 0
