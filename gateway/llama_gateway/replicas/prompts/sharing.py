"""Decide, for one model, when a prompt is saved, waited for or restored.

The first request with a shared prefix is its leader, and those that share the prefix wait for it.
The engine saves only an idle slot. So the leader is stopped at its first token, its slot is saved,
and it is sent again, which costs one token. The others then restore the file into their own slots.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from weakref import WeakKeyDictionary, WeakSet

from llama_gateway.replicas.prompts.costs import FORGET_SECONDS, LARGE, SMALLEST_GAIN, Costs
from llama_gateway.replicas.prompts.privacy import Privacy
from llama_gateway.replicas.prompts.recent import Prompt, RecentPrompts
from llama_gateway.replicas.prompts.slots import run_in_slot, slot_action
from llama_gateway.replicas.prompts.store import Entry, PromptStore
from llama_gateway.replicas.prompts.warm import WarmPrompts
from llama_gateway.replicas.replica import Replica
from llama_gateway.replicas.version import layout
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.prefix import Prefix, shared_tokens
from llama_gateway.scheduling.types import Capacity, Demand
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.types import Call
from llama_gateway.wire.usage import count

log = logging.getLogger(__name__)

_MOST_MISSES = 3  # After this many restores in a row that did not help, copying pauses.

Vacate = Callable[[int], list[int]]  # It names idle slots to empty, for this many tokens.


@dataclass(slots=True)
class _Prefill:
    """A request between its grant and its first token."""

    done: asyncio.Event
    leads: bool
    warm: int  # The tokens that it shares with a warm prompt, which need no second copy.
    expected: int = 0  # The tokens that a restored entry should save.
    is_awaited: bool = False


class SharedPrompts:
    def __init__(self, name: str, store: PromptStore, metrics: Metrics) -> None:
        self._name = name
        self._store = store
        self._metrics = metrics
        self._costs = Costs()
        self._recent = RecentPrompts()
        self._warm = WarmPrompts(store)
        self._prefills: dict[Prompt, _Prefill] = {}
        self._leaving: dict[asyncio.Event, Prefix] = {}  # These have lost their slots to others.
        self._privacy: WeakKeyDictionary[Replica, Privacy] = WeakKeyDictionary()
        self._unable: WeakSet[Replica] = WeakSet()  # Their engines cannot save at all.
        self._token_bytes = 0
        self._misses = 0
        self._paused_until = -math.inf

    def is_on(self, replica: Replica) -> bool:
        plan = replica.plan.engine
        if plan is None or not plan.saves_prompts or replica in self._unable:
            return False
        return time.monotonic() > self._paused_until

    def privacy(self, replica: Replica) -> Privacy:
        if (privacy := self._privacy.get(replica)) is None:
            assert replica.plan.engine is not None
            privacy = self._privacy[replica] = Privacy(replica.plan.engine)
        return privacy

    def capacity(self, replica: Replica) -> Capacity:
        """Prompts can be copied, or kept apart, only if the gateway knows every request's slot."""
        is_on, own, privacy = self.is_on(replica), replica.capacity, self._privacy.get(replica)
        is_divided = privacy is not None and privacy.is_divided
        if not (is_on or is_divided):
            return own
        copies = is_on and self._costs.saving_pays(1000, 1000)
        return Capacity(own.slots, own.context, own.shared_tokens, True, copies, is_divided)

    def notice(self, call: Call) -> Prompt:
        return self._recent.add(call.demand)

    async def keep_warm(self, call: Call, tokens: Sequence[int], replica: Replica) -> None:
        await self._warm.keep(call, tokens, replica, _owner(call, replica))

    def stored(self, call: Call, replica: Replica) -> int:
        return max(self._best(call, replica)[1], self._warm.best(call, replica)[1])

    def _best(self, call: Call, replica: Replica) -> tuple[Entry | None, int]:
        if self._store.is_empty or not call.demand.prefix:  # Naming the owner takes time.
            return None, 0
        return self._store.best(_owner(call, replica), call.demand.prefix)

    async def prepare(
        self, prompt: Prompt, call: Call, grant: Grant, replica: Replica, vacate: Vacate
    ) -> tuple[int, bool]:
        """Put as much of the prompt into its slot as pays. The caller must later call `finish`.

        Returns those tokens, and whether the slot holds a prompt of the call's own scope.
        """
        plan, slot, evicted = replica.plan.engine, grant.id_slot, grant.evicted
        if plan is None or slot is None:
            return 0, False
        cached = shared_tokens(prompt.prefix, evicted.prefix) if evicted else 0
        process = prompt.process = replica.supervisor and replica.supervisor.child
        # Newer engines keep the prompt that a slot loses, and bring it back for a later request.
        engine_caches = plan.caches_named_slots and not self.privacy(replica).is_divided
        entry, shared = None, 0
        if self.is_on(replica):
            entry, shared = await self._best_entry(prompt, call, grant, replica, cached)
            if engine_caches and prompt.previous_turn > shared and prompt.after is process:
                entry = None
            if evicted and (entry or not engine_caches):  # The slot's prompt would be lost.
                await self._save_evicted(evicted, cached, call, slot, replica)
        if entry:
            if not await self._restore(entry, call, grant, replica, vacate):
                return 0, False
            self._prefills[prompt].expected = shared
            return shared, True
        if engine_caches and not evicted and max(prompt.shared, prompt.previous_turn) >= LARGE:
            await run_in_slot(replica, call, slot)  # It brings nothing back into an empty slot.
        return cached, grant.slot_is_own

    def prefilled(
        self, prompt: Prompt, call: Call, grant: Grant, timings: Document, replica: Replica
    ) -> bool:
        """Learn from a request's first token, and say whether its slot should now be saved."""
        if (prefill := self._prefills.get(prompt)) is None:
            return False
        self._costs.prefill.add(count(timings, "prompt_ms"), count(timings, "prompt_n"))
        if prefill.expected and timings:
            self._judge(prefill, count(timings, "cache_n"))
        # A short beginning soon is in every slot, so it is saved only for those who wait for it.
        least = SMALLEST_GAIN if prefill.is_awaited else LARGE
        if prompt.shared - prefill.warm < least:
            return False
        gain = prompt.shared - max(prefill.warm, self._best(call, replica)[1])
        return (
            gain >= least
            and self._is_worth_saving(gain, prompt.tokens, replica)
            and self.privacy(replica).can_save(call.demand.scope, grant.id_slot)
        )

    def finish(self, prompt: Prompt) -> None:
        if prefill := self._prefills.pop(prompt, None):
            prefill.done.set()

    async def _best_entry(
        self, prompt: Prompt, call: Call, grant: Grant, replica: Replica, cached: int
    ) -> tuple[Entry | None, int]:
        """Wait for a leader. Return an entry that pays, and the most tokens that any shares."""
        if not prompt.prefix:
            return None, 0
        warm, warm_tokens = await self._warm.usable(call, replica, cached)
        while True:
            entry, shared = self._best(call, replica)
            if warm_tokens > shared:
                entry, shared = warm, warm_tokens
            if entry and not self.privacy(replica).can_restore(call.demand.scope, entry.token_ids):
                await self._store.remove(entry.name)
            elif saved := self._being_saved(prompt, max(cached, shared)):
                await saved.wait()
            elif leader := self._leader(prompt, max(cached, shared), replica):
                leader.is_awaited = True
                await leader.done.wait()
            else:
                break
        self._prefills[prompt] = _Prefill(asyncio.Event(), grant.reports_progress, warm_tokens)
        pays = entry and self._costs.restoring_pays(shared - cached, entry.tokens)
        return entry if pays else None, shared

    def _being_saved(self, prompt: Prompt, available: int) -> asyncio.Event | None:
        """While an evicted prompt is written, it is neither in a slot nor in the store."""
        for saved, prefix in self._leaving.items():
            if shared_tokens(prompt.prefix, prefix) - available >= LARGE:
                return saved
        return None

    def _leader(self, prompt: Prompt, available: int, replica: Replica) -> _Prefill | None:
        """A request that is prefilling more of this prompt than can be had already."""
        if prompt.shared - available < SMALLEST_GAIN:
            return None
        for other, prefill in self._prefills.items():
            gain = min(other.shared, shared_tokens(prompt.prefix, other.prefix)) - available
            # A short beginning is not worth the wait for a long prompt.
            is_soon = gain >= min(LARGE, other.tokens // 8)
            if prefill.leads and is_soon and self._is_worth_saving(gain, other.tokens, replica):
                return prefill
        return None

    async def _save_evicted(
        self, evicted: Demand, cached: int, call: Call, slot: int, replica: Replica
    ) -> None:
        tokens = shared_tokens(evicted.prefix, evicted.prefix)
        if tokens - cached < LARGE or evicted.adapter != call.demand.adapter:
            return
        gain = tokens - max(cached, self._store.best(_owner(call, replica), evicted.prefix)[1])
        is_usable = self.privacy(replica).can_save(evicted.scope, slot)
        if is_usable and gain >= LARGE and self._is_worth_saving(gain, evicted.prompt, replica):
            self._leaving[saved := asyncio.Event()] = evicted.prefix
            try:
                await self.save(evicted, call, slot, replica)
            finally:
                del self._leaving[saved]
                saved.set()

    def _is_worth_saving(self, gain: int, tokens: int, replica: Replica) -> bool:
        return (
            self._costs.saving_pays(gain, tokens)
            and self.is_on(replica)
            and self._size(tokens, replica) <= self._store.room
        )

    def _size(self, tokens: int, replica: Replica) -> int:
        planned = replica.plan.engine.token_bytes if replica.plan.engine else 0
        return tokens * (self._token_bytes or planned)

    async def save(self, held: Demand, call: Call, slot: int, replica: Replica) -> None:
        """Save the prompt that a slot holds, which was computed under the adapters of `call`."""
        owner, token_ids = _owner(call, replica), self.privacy(replica).tokens_in(slot)
        if not (name := await self._store.reserve(self._size(held.prompt, replica))):
            return
        kept = False
        try:
            answer = await slot_action(replica, call, slot, "save", name) or {}
            saved, size = count(answer, "n_saved"), count(answer, "n_written")
            if count(answer.get("error"), "code") == HTTPStatus.NOT_IMPLEMENTED:
                self._give_up(replica)
            elif "error" in answer or (saved and not size):  # Older engines report no error.
                self._pause("the engine could not save a slot, perhaps because the disk is full")
            elif saved:
                self._costs.save.add(count(answer.get("timings"), "save_ms"), saved)
                self._token_bytes = size // saved
                if kept := await self._store.add(name, owner, held.prefix, saved, size, token_ids):
                    self._metrics.of(self._metrics.prompt_saves, self._name).inc()
        finally:
            if not kept:
                await self._store.remove(name)

    async def _restore(
        self, entry: Entry, call: Call, grant: Grant, replica: Replica, vacate: Vacate
    ) -> bool:
        if not await self._store.use(entry) or grant.id_slot is None:
            return False
        # A restore leaves the slot the adapters of its last request. The engine would then drop the
        # restored prompt for this call, and offer it to a call with those adapters.
        may_have_others = replica.adapters and not grant.slot_is_own
        if may_have_others and not await run_in_slot(replica, call, grant.id_slot):
            return False
        while answer := await slot_action(replica, call, grant.id_slot, "restore", entry.name):
            if restored := count(answer, "n_restored"):
                self._costs.restore.add(count(answer.get("timings"), "restore_ms"), restored)
                scope = call.demand.scope
                self.privacy(replica).restored(grant.id_slot, scope, entry.token_ids, restored)
                return True
            # In a shared cache, the engine empties idle slots for a prefill but not for a restore.
            if not (replica.capacity.shared_tokens and (idle := vacate(entry.tokens))):
                if not self._store.is_pinned(entry.name):  # The cache may only be full for now.
                    await self._store.remove(entry.name)
                break
            await asyncio.gather(*(slot_action(replica, call, slot, "erase", "") for slot in idle))
        return False

    def _judge(self, prefill: _Prefill, reused: int) -> None:
        """A sliding-window or recurrent model prefills a restored prompt all over again."""
        if reused >= prefill.expected // 4:  # The expected count is only an estimate.
            self._misses = 0
            self._metrics.of(self._metrics.prompt_hits, self._name).inc()
            self._metrics.of(self._metrics.prompt_tokens_saved, self._name).inc(reused)
            return
        self._misses += 1
        if self._misses == _MOST_MISSES:
            self._pause("the engine does not reuse a restored prompt for this model")

    def _give_up(self, replica: Replica) -> None:
        if replica not in self._unable:
            reason = "this build of the engine cannot save a slot while a projector is loaded"
            log.warning("%s: prompts are not copied: %s.", self._name, reason)
        self._unable.add(replica)

    def _pause(self, reason: str) -> None:
        if time.monotonic() > self._paused_until:
            minutes = FORGET_SECONDS // 60
            log.warning(
                "%s: prompts are not copied for %d minutes: %s.", self._name, minutes, reason
            )
        self._paused_until, self._misses = time.monotonic() + FORGET_SECONDS, 0


def _owner(call: Call, replica: Replica) -> Hashable:
    """All that the saved state of a slot depends on, apart from what its prefix is made of."""
    engine = replica.plan.engine
    assert engine is not None
    return replica.version_for(call), layout(engine)
