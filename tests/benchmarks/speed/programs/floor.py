"""The lower bound for a Python tool: `floor.py BYTE_COUNT INPUT...`.

It imports NumPy and tifffile, streams the inputs through one buffer, and writes BYTE_COUNT bytes.
Compressed inputs are decoded.
"""

import sys

import numpy as np
import tifffile

BUFFER = np.ones(2**20, np.uint8)


def stream_file(file):
    with file:
        while file.readinto(BUFFER):
            pass


def read_input(path):
    if path.endswith(".gz"):
        import gzip

        return stream_file(gzip.open(path))
    if path.endswith((".png", ".jpg")):
        import imagecodecs

        return imagecodecs.imread(path)
    if path.endswith(".tif"):
        with tifffile.TiffFile(path) as tiff:
            if tiff.pages.first.compression != tifffile.COMPRESSION.NONE:
                return sum(1 for page in tiff.pages for _ in page.segments(maxworkers=1))
    return stream_file(open(path, "rb", buffering=0))


byte_count = int(sys.argv[1])
for path in sys.argv[2:]:
    read_input(path)
with open("out.bin", "wb") as output:
    for offset in range(0, byte_count, BUFFER.size):
        output.write(BUFFER[: byte_count - offset])
