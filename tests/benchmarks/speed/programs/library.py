"""One of brightcli's Python functions on arrays: `library.py OPERATION INPUT...`."""

import sys

import tifffile

import brightcli

operation, *paths = sys.argv[1:]
result = getattr(brightcli, operation)(*map(tifffile.imread, paths))
array = {"normalize": "image", "subtract": "map", "fuse": "map", "threshold": "mask", "detect": "mask"}[
    operation
]
tifffile.imwrite("out.tif", getattr(result, array))
