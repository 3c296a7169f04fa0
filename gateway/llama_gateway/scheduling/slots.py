"""What each of the engine's slots holds, as far as we can tell, and which one to use next."""

from dataclasses import dataclass
from operator import attrgetter

from llama_gateway.scheduling.prefix import Prefix, common_length, shared_tokens

_WORTH_A_GAP = 64  # The characters of cached prompt that justify skipping a lower slot.


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    text: str = ""
    prefix: Prefix = ()
    adapter: str = ""


class Slots:
    def __init__(self, count: int) -> None:
        self._idle = [Slot(number) for number in range(count)]  # Least recently used first.

    def cached_tokens(self, prefix: Prefix) -> int:
        if not prefix:
            return 0
        return max((shared_tokens(prefix, slot.prefix) for slot in self._idle), default=0)

    def guess(self, prefix: Prefix) -> Slot | None:
        """Take the slot that the engine would: the best match, else the least recently used."""
        return self._take(
            max(self._idle, key=lambda s: shared_tokens(prefix, s.prefix), default=None)
        )

    def place(self, text: str) -> Slot | None:
        """Take the lowest slot, unless another holds clearly more of this prompt.

        With a KV cache for each slot, the engine batches only slots whose numbers are adjacent.
        Left to choose, it scatters a few callers over many slots and computes each by itself.
        """
        best, clearly_more = None, ""
        for slot in sorted(self._idle, key=attrgetter("number")):
            if slot.text.startswith(clearly_more):
                best, needed = slot, common_length(slot.text, text) + _WORTH_A_GAP
                if needed > len(text):
                    break
                clearly_more = text[:needed]
        return self._take(best)

    def give_back(self, slot: Slot, text: str, prefix: Prefix, adapter: str) -> None:
        slot.text, slot.prefix, slot.adapter = text, prefix, adapter
        self._idle.append(slot)

    def _take(self, slot: Slot | None) -> Slot | None:
        if slot:
            self._idle.remove(slot)
        return slot
