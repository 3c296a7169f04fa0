"""What each of the engine's slots holds, as far as we can tell, and which one to use next.

The engine makes a request wait for the slot that it names, even while others are free. A request
that names none takes any free slot, so we name none of those until we have seen which it took.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.prefix import PrefixIndex, common_length
from llama_gateway.scheduling.types import CHARS_PER_TOKEN, Capacity, Demand

UNKNOWN = Demand(scope="?")  # A slot may hold anybody's tokens. No caller has this scope.
_WORTH_A_MOVE = 64  # The characters of cached prompt that justify skipping a lower slot.
_CHECK_SECONDS = 1  # A request waits at most this long for us to see which slots are taken.


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    last: Demand | None = None  # The request whose prompt it holds, or None if it is empty.
    is_guess: bool = False  # The engine may have given it to another request since.

    @property
    def held(self) -> Demand | None:
        return UNKNOWN if self.is_guess else self.last

    def shared_chars(self, demand: Demand) -> int:
        held = self.held
        is_usable = held and held.cacheable and held.sharing == demand.sharing
        return common_length(held.text, demand.text) if held and is_usable else 0


class Slots:
    """A set of slots is a number, with one bit for each."""

    def __init__(self, count: int) -> None:
        self.version = 0  # It changes whenever a list of the busy slots would be out of date.
        self.check_until = 0.0
        self.prefixes = PrefixIndex[Slot]()  # Those of the idle slots.
        self._all = [Slot(number) for number in range(count)]
        self._by_age = dict.fromkeys(self._all)  # The idle ones, least recently used first.
        self._filled: dict[Slot, int] = {}  # Those that hold tokens, and since which decode step.
        self._step = 0  # That at which a request last ended.
        # The idle ones by their prompts. The best match for a prompt sorts next to it.
        self._by_text: list[tuple[tuple[str, str], str, int]] = []
        self._idle = self._every = (1 << count) - 1
        self._doubtful = 0  # An unplaced or abandoned request may be in these.
        self._held: dict[Grant, Slot] = {}  # For an unplaced request, this is a guess.
        self._unplaced: set[Grant] = set()
        self._located = True  # Every unplaced request is known to be in a doubtful slot.
        self._lingering = False  # A request may run on, although we have closed its connection.

    @property
    def needs_check(self) -> bool:
        return self._lingering or not self._located

    def emptied(self, count: int) -> "Slots":
        """The slots of a restarted engine. The requests that hold one keep it until they end."""
        slots = Slots(count)
        for grant in self._held:
            if grant.id_slot is not None and grant.id_slot < count:
                slots._hold(grant, slots._all[grant.id_slot])
        return slots

    def can_place(self, demand: Demand) -> bool:
        if demand.placeable and demand.own_slot is not None:
            return self._all[demand.own_slot % len(self._all)] in self._by_age
        return demand.placeable and bool(self._idle & ~self._doubtful)

    def place(self, grant: Grant, capacity: Capacity, gap_tokens: float) -> Slot:
        """Take the lowest slot, unless another holds clearly more of this prompt.

        With a KV cache for each slot, every run of adjacent busy slots takes a forward pass of its
        own. A new run costs this request about as much as `gap_tokens` of prefill.
        """
        demand, free = grant.demand, self._idle & ~self._doubtful
        if demand.own_slot is not None:
            return self._hold(grant, self._all[demand.own_slot % len(self._all)])
        busy = 0 if capacity.shared_tokens else self._every & ~free
        gapless = free & (busy << 1 | busy >> 1) or free
        best, margin = self._all[(free & -free).bit_length() - 1], _WORTH_A_MOVE
        gapless |= 1 << best.number
        if capacity.is_divided:  # The engine cannot bring back a prompt that loses its slot.
            best, margin = next(s for s in self._by_age if gapless >> s.number & 1), 1
        most: float = best.shared_chars(demand) + margin
        position = bisect_left(self._by_text, (demand.sharing, demand.text))
        for _, _, number in self._by_text[max(0, position - 1) : position + 1]:
            chars: float = self._all[number].shared_chars(demand)
            if not gapless >> number & 1:
                chars -= (gap_tokens + grant.stored) * CHARS_PER_TOKEN
            if free >> number & 1 and chars >= most:
                best, most = self._all[number], chars
        return self._hold(grant, best)

    def leave_to_engine(self, grant: Grant, now: float, *, guess: bool) -> None:
        """With `guess`, assume that it takes the best match, else the least recently used."""
        self._unplaced.add(grant)
        self._doubtful |= self._idle
        scope, adapter = grant.demand.sharing
        for slot in self._by_age:  # It may put a prompt that theirs cannot share into any of them.
            last = slot.last
            slot.is_guess |= last is None or last.scope != scope or last.adapter != adapter
        self._lose_track(now)
        if guess and self._idle:
            holders = self.prefixes.longest(grant.demand.prefix)[1]
            self._hold(grant, next(iter(holders or self._by_age)))

    def give_back(self, grant: Grant, now: float, step: int, *, lingers: bool) -> None:
        slot, unplaced = self._held.pop(grant, None), grant in self._unplaced
        self._step = step
        if slot:
            slot.last = grant.demand if grant.generated else UNKNOWN
            slot.is_guess = unplaced or not self._located
            self._by_age[slot], self._filled[slot] = None, step
            self._idle |= 1 << slot.number
            self._index(slot)
            if lingers or not self._located:
                self._doubtful |= 1 << slot.number
        self._lingering |= lingers and (unplaced or slot is not None)
        if unplaced:
            self._unplaced.remove(grant)
            self._lose_track(now)
            if not (self._unplaced or self._lingering):
                self._settle(0, 0 if slot else self._doubtful)

    def vacate(self, tokens: int) -> list[int]:
        """Give up the prompts of the least recently used idle slots, until `tokens` are free."""
        numbers = []
        for slot in self._by_age:
            if tokens > 0 and slot.last and not self._doubtful >> slot.number & 1:
                numbers.append(slot.number)
                tokens -= slot.last.prompt
                self.erased(slot.number)
        return numbers

    def idle_before(self, step: float) -> int | None:
        """A slot whose tokens nobody has used since that decode step."""
        slot = next(iter(self._filled), None)
        is_old = slot and self._filled[slot] < step and not self._doubtful >> slot.number & 1
        return slot.number if slot and is_old else None

    def erased(self, number: int) -> None:
        """A restart may have left fewer slots."""
        if number < len(self._all) and (slot := self._all[number]) in self._by_age:
            self._unindex(slot)
            self._filled.pop(slot, None)
            slot.last = None

    def saw(self, busy: set[int] | None, version: int) -> None:
        """Take the engine's list of its busy slots, or None if it gives none."""
        if busy is None:
            self.check_until = 0
            if not (self._unplaced or self._held):  # An idle engine drops abandoned requests.
                self._lingering = False
                self._settle(0, self._doubtful)
        elif version == self.version:
            others = busy - {grant.id_slot for grant in self._held}
            expected = sum(grant.demand.slots for grant in self._unplaced)
            if len(others) >= expected:  # Otherwise one of them has yet to take its slot.
                self._lingering = len(others) > expected
                taken = sum(1 << number for number in others)
                self._settle(taken, taken)

    def _hold(self, grant: Grant, slot: Slot) -> Slot:
        self._unindex(slot)
        del self._by_age[slot]
        self._filled.pop(slot, None)
        self._idle &= ~(1 << slot.number)
        self._held[grant] = slot
        return slot

    def _index(self, slot: Slot) -> None:
        if (last := slot.last) and last.cacheable:
            self.prefixes.add(slot, last.prefix)
            insort(self._by_text, (last.sharing, last.text, slot.number))

    def _unindex(self, slot: Slot) -> None:
        if (last := slot.last) and last.cacheable:
            self.prefixes.remove(slot, last.prefix)
            del self._by_text[bisect_left(self._by_text, (last.sharing, last.text, slot.number))]

    def _lose_track(self, now: float) -> None:
        if self._located:
            self.check_until = now + _CHECK_SECONDS
        self._located = False
        self.version += 1

    def _settle(self, doubtful: int, overwritten: int) -> None:
        for slot in self._by_age if overwritten else ():
            if overwritten >> slot.number & 1:
                self._unindex(slot)
                self._filled.pop(slot, None)
                slot.last, self._filled[slot] = UNKNOWN, self._step
        self._doubtful, self._located, self.check_until = doubtful, True, 0
