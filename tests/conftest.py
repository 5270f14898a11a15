import os

# The program uses one BLAS thread. Results in this process must round as it does.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import pytest
import tifffile

from tests.support.cli import create_in_process_runner, generate_pair


@pytest.fixture
def brightcli(tmp_path, monkeypatch, capfd):
    """A function that runs a command line in a temporary directory containing the pair a.tif and b.tif."""
    monkeypatch.chdir(tmp_path)
    for name, image in zip(("a.tif", "b.tif"), generate_pair(), strict=True):
        tifffile.imwrite(name, image)
    return create_in_process_runner(capfd)
