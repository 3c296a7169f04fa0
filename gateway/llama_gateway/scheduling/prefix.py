"""Fingerprints of a prompt's beginning, which are quick to compare."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Generic, TypeVar

from llama_gateway.scheduling.types import CHARS_PER_TOKEN

LONG_TOKENS = 256  # A shorter prefix may be worth a copy, but never a change in the queue's order.
LONG = 20  # The number of cuts before that length.
_GROWTH = 1.15  # Each cut lies this much further into the prompt than the last.
_CUTS = tuple(int(LONG_TOKENS * CHARS_PER_TOKEN * _GROWTH**step) for step in range(-LONG, 60))

Prefix = tuple[int, ...]  # For each cut, a hash of all the text before it.
Holder = TypeVar("Holder", bound=Hashable)


class PrefixIndex(Generic[Holder]):
    """Finds who holds the most of a prompt, in a time that does not depend on their number."""

    def __init__(self) -> None:
        self._holders: defaultdict[int, dict[Holder, None]] = defaultdict(dict)

    def add(self, holder: Holder, prefix: Prefix) -> None:
        for each in prefix:
            self._holders[each][holder] = None

    def remove(self, holder: Holder, prefix: Prefix) -> None:
        for each in prefix:
            holders = self._holders[each]
            del holders[holder]
            if not holders:
                del self._holders[each]

    def has_long(self, prefix: Prefix) -> bool:
        return len(prefix) > LONG and prefix[LONG] in self._holders

    def longest(self, prefix: Prefix) -> tuple[int, Collection[Holder]]:
        """The most tokens of this prompt that anybody holds, and who holds them."""
        if not prefix or prefix[0] not in self._holders:
            return 0, ()
        cuts = bisect(prefix, False, 1, key=lambda each: each not in self._holders)
        return _CUTS[cuts - 1] // CHARS_PER_TOKEN, self._holders[prefix[cuts - 1]]


def prefix_of(text: str, salt: Hashable = "") -> Prefix:
    hashes, start, value = [], 0, hash(salt)
    for end in _CUTS[: bisect(_CUTS, len(text))]:
        hashes.append(value := hash((value, text[start:end])))
        start = end
    return tuple(hashes)


def shared_tokens(one: Prefix, other: Prefix) -> int:
    chars = 0
    for cut, mine, theirs in zip(_CUTS, one, other, strict=False):
        if mine != theirs:
            break
        chars = cut
    return chars // CHARS_PER_TOKEN


def at_most(tokens: int) -> int:
    """An upper bound for shared tokens, since two prompts may agree almost up to the next cut."""
    return int(tokens * _GROWTH)


def common_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The number of characters or tokens with which both begin."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
