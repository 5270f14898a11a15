import numpy as np
import pytest

from brightcli.blocks import (
    ArraySource,
    Box,
    MaterializedSource,
    RawFile,
    Runtime,
    collect_blocks,
    scan_blocks,
    use_runtime,
)


def test_raw_file_round_trips_boxes(tmp_path):
    data = np.arange(2 * 3 * 4 * 5, dtype=">u2").reshape(2, 3, 4, 5)
    with (tmp_path / "raw").open("w+b") as file:
        raw_file = RawFile(file, data.shape, data.dtype, offset=7)
        for box in Box.from_shape((3, 4, 5)).split((2, 3, 2)):
            raw_file[box.slices] = data[box.slices]
        box = Box((1, 1, 0), (3, 3, 5))
        np.testing.assert_array_equal(raw_file[box.slices], data[box.slices])
    assert (tmp_path / "raw").read_bytes()[7:] == data.tobytes()


@pytest.mark.parametrize("max_in_memory_bytes", [0, 1 << 30])
def test_materialization_preserves_values_and_validity_and_leaves_no_file(max_in_memory_bytes, tmp_path):
    data = np.random.default_rng(0).random((1, 1, 700, 600), np.float32)
    source = ArraySource(data, data > 0.1)
    with use_runtime(Runtime(temporary_directory=tmp_path)):
        materialized = MaterializedSource(source, max_in_memory_bytes)
        scan_blocks(source, materialized)
    result = collect_blocks(materialized)
    np.testing.assert_array_equal(result.valid, data > 0.1)
    np.testing.assert_array_equal(result.fill_invalid(0), np.where(data > 0.1, data, 0))
    assert not list(tmp_path.iterdir())
