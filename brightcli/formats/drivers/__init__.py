"""The implementations of the formats in `brightcli.formats.registry`, which imports each on first use.

`array_file`, `deflate` and `pillow` hold code that several drivers share.
"""
