"""Fingerprints of a prompt's beginning, which are quick to compare."""

from llama_gateway.scheduling.types import CHARS_PER_TOKEN

_SHORTEST = 1024  # Characters. A shorter prefix is cheaper to prefill again than to wait for.
_GROWTH = 1.15  # Each cut lies this much further into the prompt than the last.
_CUTS = tuple(int(_SHORTEST * _GROWTH**step) for step in range(60))

Prefix = tuple[int, ...]  # One hash for each stretch between cuts. Empty for a short prompt.


def prefix_of(text: str, salt: str = "") -> Prefix:
    hashes, start = [], 0
    for end in _CUTS:
        if end > len(text):
            break
        hashes.append(hash((salt, text[start:end])))
        start = end
    return tuple(hashes)


def shared_tokens(one: Prefix, other: Prefix) -> int:
    chars = 0
    for cut, mine, theirs in zip(_CUTS, one, other, strict=False):
        if mine != theirs:
            break
        chars = cut
    return chars // CHARS_PER_TOKEN


def most_shared_tokens(one: Prefix, other: Prefix) -> int:
    """An upper bound, since two prompts may agree almost up to the next cut."""
    return int(shared_tokens(one, other) * _GROWTH)


def common_length(one: str, other: str) -> int:
    """The number of characters with which both texts begin."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
