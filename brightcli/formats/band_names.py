"""Names such as `B2.tif,B3.tif`, which list the files of an image's channels."""

import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from brightcli.formats.base import StrPath
from brightcli.formats.registry import is_image_name, split_name, split_selector

_SEPARATORS = "_-. "


def split_band_list(name: StrPath) -> list[Path]:
    """Return the names in `name`, which is split at each comma that follows the name of an image.

    The result is `[name]` if it is no such list, or if a file has that exact name.
    """
    band_names, pending_parts = [], []
    for part in str(name).split(","):
        pending_parts.append(part)
        if is_image_name(candidate := ",".join(pending_parts)):
            band_names.append(Path(os.path.expanduser(candidate)))
            pending_parts = []
    is_list = len(band_names) > 1 and not pending_parts and not os.path.lexists(split_selector(name)[0])
    return band_names if is_list else [Path(name)]


def extract_band_names(band_names: Sequence[Path]) -> list[str]:
    """Return the part of each stem that distinguishes it, such as B2 for `scene_B2_10m.tif`."""
    prefix_length, suffix_length = _count_common_words(words := _split_stems(band_names))
    return ["".join(stem[prefix_length : len(stem) - suffix_length]) for stem in words]


def get_band_list_name(band_names: Sequence[Path]) -> str:
    """Return the common prefix of the stems or, if they have none, the name of the first file's directory."""
    prefix_length, _ = _count_common_words(words := _split_stems(band_names))
    prefix = "".join(words[0][:prefix_length]).strip(_SEPARATORS)
    return prefix or Path(os.path.abspath(band_names[0])).parent.name.lstrip(".") or "".join(words[0])


def _split_stems(names: Sequence[Path]) -> list[list[str]]:
    """Return the words of each stem, with the separators as words."""
    return [re.split(f"([{re.escape(_SEPARATORS)}])", split_name(name)[0]) for name in names]


def _count_common_words(words: list[list[str]]) -> tuple[int, int]:
    """Return the lengths of the common prefix and suffix. At least one word of each stem is in neither."""
    max_length = min(map(len, words)) - 1

    def count_equal_words(indices: range) -> int:
        return len(list(takewhile(lambda index: len({stem[index] for stem in words}) == 1, indices)))

    prefix_length = count_equal_words(range(max_length))
    return prefix_length, count_equal_words(range(-1, prefix_length - max_length - 1, -1))
