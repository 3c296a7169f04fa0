"""Copy prompts between slots and the store, and learn what that costs and whether it works."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from http import HTTPStatus
from weakref import WeakSet

from llama_gateway.replicas.prompts.costs import FORGET_SECONDS, Costs
from llama_gateway.replicas.prompts.slots import run_in_slot, slot_action
from llama_gateway.replicas.prompts.store import Entry, PromptStore
from llama_gateway.replicas.replica import Replica
from llama_gateway.replicas.version import layout
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.types import Demand
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.wire.types import Call
from llama_gateway.wire.usage import count

log = logging.getLogger(__name__)

_MOST_MISSES = 3  # After this many restores in a row that did not help, copying pauses.

Vacate = Callable[[int], list[int]]  # It names idle slots to empty, for this many tokens.


class Copier:
    def __init__(self, name: str, store: PromptStore, metrics: Metrics) -> None:
        self.costs = Costs()
        self._name = name
        self._store = store
        self._metrics = metrics
        self._unable: WeakSet[Replica] = WeakSet()  # Their engines cannot save at all.
        self._token_bytes = 0
        self._misses = 0
        self._paused_until = -math.inf

    def is_on(self, replica: Replica) -> bool:
        plan = replica.plan.engine
        if plan is None or not plan.saves_prompts or replica in self._unable:
            return False
        return time.monotonic() > self._paused_until

    def is_worth_saving(self, gain: int, tokens: int, replica: Replica) -> bool:
        return (
            self.costs.saving_pays(gain, tokens)
            and self.is_on(replica)
            and self._size(tokens, replica) <= self._store.room
        )

    async def save(
        self, held: Demand, token_ids: Sequence[int], call: Call, slot: int, replica: Replica
    ) -> None:
        """Save the prompt of `held`, which is in this slot, on behalf of `call`."""
        owner = owner_of(held.adapter_name, replica)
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
                self.costs.save.add(count(answer.get("timings"), "save_ms"), saved)
                self._token_bytes = size // saved
                if kept := await self._store.add(name, owner, held.prefix, saved, size, token_ids):
                    self._metrics.of(self._metrics.prompt_saves, self._name).inc()
        finally:
            if not kept:
                await self._store.remove(name)

    async def restore(
        self, entry: Entry, call: Call, grant: Grant, replica: Replica, vacate: Vacate
    ) -> int:
        """Return the tokens that are now in the grant's slot, or 0 if that failed."""
        if not await self._store.use(entry) or grant.id_slot is None:
            return 0
        # A restore leaves the slot the adapters of its last request. The engine would then drop the
        # restored prompt for this call, and offer it to a call with those adapters.
        may_have_others = replica.adapters and not grant.slot_is_own
        if may_have_others and not await run_in_slot(replica, call, grant.id_slot):
            return 0
        while answer := await slot_action(replica, call, grant.id_slot, "restore", entry.name):
            if restored := count(answer, "n_restored"):
                self.costs.restore.add(count(answer.get("timings"), "restore_ms"), restored)
                return restored
            # In a shared cache, the engine empties idle slots for a prefill but not for a restore.
            if not (replica.capacity.shared_tokens and (idle := vacate(entry.tokens))):
                if not self._store.is_pinned(entry.name):  # The cache may only be full for now.
                    await self._store.remove(entry.name)
                break
            await asyncio.gather(*(slot_action(replica, call, slot, "erase", "") for slot in idle))
        return 0

    def judge(self, expected: int, reused: int) -> None:
        """A sliding-window or recurrent model prefills a restored prompt all over again."""
        if reused >= expected // 4:  # The expected count is only an estimate.
            self._misses = 0
            self._metrics.of(self._metrics.prompt_hits, self._name).inc()
            self._metrics.of(self._metrics.prompt_tokens_saved, self._name).inc(reused)
            return
        self._misses += 1
        if self._misses == _MOST_MISSES:
            self._pause("the engine does not reuse a restored prompt for this model")

    def _size(self, tokens: int, replica: Replica) -> int:
        planned = replica.plan.engine.token_bytes if replica.plan.engine else 0
        return tokens * (self._token_bytes or planned)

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


def owner_of(adapter: str, replica: Replica) -> Hashable:
    """All that the saved state of a slot depends on, apart from what its prefix is made of."""
    engine = replica.plan.engine
    assert engine is not None
    return replica.version_for(adapter), layout(engine)
