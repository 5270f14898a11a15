"""The rules of `--exclude FILE[:bits=...|:values=...]`, which convert a quality band to a mask."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from brightcli.blocks import Array, Block, Box, Mask, Source, map_blocks, remove_roundoff
from brightcli.errors import BrightcliError, ParameterError

_MAX_BIT_INDEX = 63


@dataclass(frozen=True)
class ExclusionRule:
    """Selects the pixels to exclude. With neither attribute set, they are the nonzero ones.

    Attributes:
        bit_mask: Exclude a pixel that has any of these bits.
        value_ranges: Exclude a pixel in any of these inclusive ranges.
    """

    bit_mask: int = 0
    value_ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the rule `text`, which is empty, or like "bits=3,4" or "values=0,8-10".

        Raises:
            ParameterError: `text` has another form.
        """
        if not text:
            return cls()
        keyword, _, items = text.partition("=")
        matches = [
            re.fullmatch(r"\s*(-?[0-9]{1,20})(?:-(-?[0-9]{1,20}))?\s*", item) for item in items.split(",")
        ]
        ranges = tuple((int(match[1]), int(match[2] or match[1])) for match in matches if match)
        if len(ranges) == len(matches) and all(low <= high for low, high in ranges):
            if keyword == "values":
                return cls(value_ranges=ranges)
            if keyword == "bits" and all(low >= 0 and high <= _MAX_BIT_INDEX for low, high in ranges):
                return cls(bit_mask=sum({1 << bit for low, high in ranges for bit in range(low, high + 1)}))
        raise ParameterError(
            f"--exclude takes FILE, FILE:bits=3,4 (from 0 to {_MAX_BIT_INDEX}) or FILE:values=0,8-10, "
            f"got FILE:{text}"
        )

    def create_mask(self, source: Source, *, has_alpha: bool) -> Source:
        """Return a lazy mask that is 0 where any channel of `source` is excluded, and otherwise 1.

        A nodata pixel has unknown quality, so it is excluded. There are two exceptions: 0 is tested like
        any value, since rasterized masks declare their background as nodata; and if `has_alpha`, a
        transparent pixel is unpainted, so it is kept.

        Raises:
            BrightcliError: The data type of `source` does not have the bits of the rule.
        """
        bit_count = 8 * source.dtype.itemsize
        if self.bit_mask >> bit_count:
            raise BrightcliError(
                f"is {source.dtype}, which has no bit {self.bit_mask.bit_length() - 1}; bits count from 0",
                source.name,
            )

        def create_block(_: Box, block: Block) -> Block:
            excluded = self._match_values(block.fill_invalid(0), source.name)
            if block.valid is not None and has_alpha:
                excluded &= block.valid
            elif block.valid is not None:
                excluded = np.where(block.valid | (block.data == 0), excluded, True)
            inside = ~excluded.any(axis=0, keepdims=True)
            return Block(inside.astype(np.uint8))

        return map_blocks(create_block, remove_roundoff(source), dtype=np.uint8)

    def _match_values(self, data: Array, name: str) -> Mask:
        if not (self.bit_mask or self.value_ranges):
            return np.asarray(data != 0)
        if data.dtype.kind == "f":
            integers = np.rint(data)
            if not np.allclose(data, integers, rtol=0, atol=1e-3):
                raise BrightcliError(
                    "has fractional values, so it is not a quality band; resample it by nearest neighbor",
                    name,
                )
            data = integers.astype(np.int64)
        excluded: Mask = np.zeros(data.shape, bool)
        if self.bit_mask:
            flags = data.astype(np.uint64) & np.uint64(self.bit_mask)
            excluded |= flags != 0
        for low, high in self.value_ranges:
            excluded |= (data >= low) & (data <= high)
        return excluded
