"""Decide, for one model, when a prompt is saved, waited for or restored.

The first request with a shared prefix is its leader, and those that share the prefix wait for it.
The engine saves only an idle slot. So the leader is stopped at its first token, its slot is saved,
and it is sent again, which costs one token. The others then restore the file into their own slots.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from llama_gateway.replicas.prompts.copier import Copier, Vacate, owner_of
from llama_gateway.replicas.prompts.costs import LARGE, SMALLEST_GAIN
from llama_gateway.replicas.prompts.privacy import Privacy
from llama_gateway.replicas.prompts.recent import Prompt, RecentPrompts
from llama_gateway.replicas.prompts.slots import run_in_slot, slot_action
from llama_gateway.replicas.prompts.store import Entry, PromptStore
from llama_gateway.replicas.prompts.warm import WarmPrompts
from llama_gateway.replicas.replica import Replica
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.prefix import Prefix, shared_tokens
from llama_gateway.scheduling.types import Capacity, Demand
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.types import Call
from llama_gateway.wire.usage import count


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
        self._store = store
        self._copier = Copier(name, store, metrics)
        self._recent = RecentPrompts()
        self._warm = WarmPrompts(store)
        self._prefills: dict[Prompt, _Prefill] = {}
        self._leaving: dict[asyncio.Event, Prefix] = {}  # These have lost their slots to others.
        self._privacy: WeakKeyDictionary[Replica, Privacy] = WeakKeyDictionary()

    def privacy(self, replica: Replica) -> Privacy:
        if (privacy := self._privacy.get(replica)) is None:
            assert replica.plan.engine is not None
            privacy = self._privacy[replica] = Privacy(replica.plan.engine)
        return privacy

    def capacity(self, replica: Replica) -> Capacity:
        """Prompts can be copied, or kept apart, only if the gateway knows every request's slot."""
        is_on, own = self._copier.is_on(replica), replica.capacity
        privacy = self._privacy.get(replica)
        is_divided = privacy is not None and privacy.is_divided
        if not (is_on or is_divided):
            return own
        copies = is_on and self._copier.costs.saving_pays(1000, 1000)
        return Capacity(own.slots, own.context, own.shared_tokens, True, copies, is_divided)

    def notice(self, call: Call) -> Prompt:
        return self._recent.add(call.demand)

    async def keep_warm(self, call: Call, tokens: Sequence[int], replica: Replica) -> None:
        await self._warm.keep(call, tokens, replica, owner_of(call.adapters.name, replica))

    def stored(self, call: Call, replica: Replica) -> int:
        return max(self._best(call, replica)[1], self._warm.best(call, replica)[1])

    def _best(self, call: Call, replica: Replica) -> tuple[Entry | None, int]:
        if self._store.is_empty or not call.demand.prefix:  # Naming the owner takes time.
            return None, 0
        return self._store.best(owner_of(call.adapters.name, replica), call.demand.prefix)

    async def prepare(
        self, prompt: Prompt, call: Call, grant: Grant, replica: Replica, vacate: Vacate
    ) -> tuple[int, bool]:
        """Put as much of the prompt into its slot as pays. The caller must later call `finish`.

        Returns those tokens, and whether the slot holds a prompt of the call's own scope.
        """
        slot, evicted = grant.id_slot, grant.evicted
        if slot is None:
            return 0, False
        cached = shared_tokens(prompt.prefix, evicted.prefix) if evicted else 0
        process = prompt.process = replica.supervisor and replica.supervisor.child
        engine_caches = self._engine_caches(replica)
        entry, shared = None, 0
        if self._copier.is_on(replica):
            entry, shared = await self._best_entry(prompt, call, grant, replica, cached)
            if engine_caches and prompt.previous_turn > shared and prompt.after is process:
                entry = None
            if evicted and (entry or not engine_caches):  # The slot's prompt would be lost.
                await self._save_evicted(evicted, cached, call, slot, replica)
        if entry:
            if not (restored := await self._copier.restore(entry, call, grant, replica, vacate)):
                return 0, False
            self.privacy(replica).restored(slot, call.demand.scope, entry.token_ids, restored)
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
        self._copier.costs.prefill.add(count(timings, "prompt_ms"), count(timings, "prompt_n"))
        if prefill.expected and timings:
            self._copier.judge(prefill.expected, count(timings, "cache_n"))
        # A short beginning soon is in every slot, so it is saved only for those who wait for it.
        least = SMALLEST_GAIN if prefill.is_awaited else LARGE
        if prompt.shared - prefill.warm < least:
            return False
        gain = prompt.shared - max(prefill.warm, self._best(call, replica)[1])
        return (
            gain >= least
            and self._copier.is_worth_saving(gain, prompt.tokens, replica)
            and self.privacy(replica).can_save(call.demand.scope, grant.id_slot)
        )

    def finish(self, prompt: Prompt) -> None:
        if prefill := self._prefills.pop(prompt, None):
            prefill.done.set()

    async def empty(self, ended: Call, replica: Replica, grant: Grant) -> bool:
        """Empty a slot, and keep its prompt as if another had taken it. Say whether that worked."""
        assert grant.id_slot is not None
        call = replace(ended, body=b"empty", document=None)  # No caller is blamed for a crash.
        if self._engine_caches(replica):
            await run_in_slot(replica, call, grant.id_slot)
        elif grant.evicted:
            await self._save_evicted(grant.evicted, 0, call, grant.id_slot, replica)
        answer = await slot_action(replica, call, grant.id_slot, "erase", "")
        return answer is not None and "error" not in answer

    def _engine_caches(self, replica: Replica) -> bool:
        """Newer engines keep the prompt that a slot loses, and bring it back for a later call."""
        plan = replica.plan.engine
        return bool(plan and plan.caches_named_slots and not self.privacy(replica).is_divided)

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
        pays = entry and self._copier.costs.restoring_pays(shared - cached, entry.tokens)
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
            may_wait = prefill.leads and is_soon
            if may_wait and self._copier.is_worth_saving(gain, other.tokens, replica):
                return prefill
        return None

    async def _save_evicted(
        self, evicted: Demand, cached: int, call: Call, slot: int, replica: Replica
    ) -> None:
        tokens = shared_tokens(evicted.prefix, evicted.prefix)
        if tokens - cached < LARGE:
            return
        _, stored = self._store.best(owner_of(evicted.adapter_name, replica), evicted.prefix)
        gain = tokens - max(cached, stored)
        is_useful = gain >= LARGE and self.privacy(replica).can_save(evicted.scope, slot)
        if is_useful and self._copier.is_worth_saving(gain, evicted.prompt, replica):
            self._leaving[saved := asyncio.Event()] = evicted.prefix
            try:
                await self.save(evicted, call, slot, replica)
            finally:
                del self._leaving[saved]
                saved.set()

    async def save(self, held: Demand, call: Call, slot: int, replica: Replica) -> None:
        await self._copier.save(held, self.privacy(replica).tokens_in(slot), call, slot, replica)
