"""A cache of decoded strips and tiles, which adjacent blocks share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence

from brightcli.blocks import Array

# The index of a page, and the index of a segment in that page.
type SegmentKey = tuple[int, int]

SPARE_BYTES = 12 << 20
_MAX_REVISITED_BYTES = 52 << 20
_MIN_ENTRY_BYTES = 4096


class _CacheEntry:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.segment: Array | None = None


class SegmentCache:
    """A thread-safe LRU cache whose capacity is the largest request plus `SPARE_BYTES`.

    Args:
        decode: Returns a segment. Concurrent requests for one segment call it once.
        segment_bytes: The size of a decoded segment.
        revisited_bytes: The size of the segments that a scan reads repeatedly. It is added to the capacity
            unless it is too large.
    """

    def __init__(
        self, decode: Callable[[SegmentKey], Array], segment_bytes: int, revisited_bytes: int
    ) -> None:
        self._decode = decode
        spare_bytes = SPARE_BYTES + (revisited_bytes if revisited_bytes <= _MAX_REVISITED_BYTES else 0)
        self._spare_entry_count = spare_bytes // max(segment_bytes, _MIN_ENTRY_BYTES)
        self._capacity = 0
        self._entries: OrderedDict[SegmentKey, _CacheEntry] = OrderedDict()
        self._lock = threading.Lock()

    def iter_segments(self, keys: Sequence[SegmentKey]) -> Iterator[tuple[int, Array]]:
        """Yield each index into `keys` with its decoded segment, in any order."""
        with self._lock:
            self._capacity = max(self._capacity, len(keys) + self._spare_entry_count)
            entries = [self._get_or_create_entry(key) for key in keys]
            while len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        # Adjacent blocks need the same segments, so a thread first decodes those that no other has locked.
        pending = list(range(len(keys)))
        for blocking in (False, True):
            indices, pending = pending, []
            for index in indices:
                entry = entries[index]
                if not entry.lock.acquire(blocking=blocking):
                    pending.append(index)
                    continue
                try:
                    if entry.segment is None:
                        entry.segment = self._decode(keys[index])
                finally:
                    entry.lock.release()
                yield index, entry.segment

    def _get_or_create_entry(self, key: SegmentKey) -> _CacheEntry:
        if key in self._entries:
            self._entries.move_to_end(key)
        else:
            self._entries[key] = _CacheEntry()
        return self._entries[key]
