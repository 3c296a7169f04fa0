"""Empty the idle slots of a shared KV cache, whose tokens slow every answer.

Attention runs up to the last cell that any slot uses. The engine would empty idle slots at each
new request, but the prompt store has to switch that off. So a burst of callers would leave its
tokens behind for good, and a lone caller on a GPU could spend half of each step on them.
"""

import asyncio
from dataclasses import replace

from llama_gateway.calls.queue import Queue
from llama_gateway.replicas.prompts.sharing import SharedPrompts
from llama_gateway.replicas.replica import Replica
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.types import Outcome
from llama_gateway.wire.types import Call
from llama_gateway.wire.usage import Usage

_sweeps: dict[Replica, asyncio.Task[None]] = {}  # One at a time, since streams wait for each copy.


def sweep(queue: Queue, prompts: SharedPrompts, replica: Replica, ended: Call) -> None:
    """Begin to empty the stale slots, if there are any. `ended` tells the engine's adapters."""
    plan = replica.plan.engine
    may_erase = plan and plan.saves_prompts and replica not in _sweeps
    if may_erase and (grant := queue.scheduler.take_stale(replica)):
        # With a body of its own, a crash is blamed on no caller.
        call = replace(ended, body=b"sweep", document=None)
        _sweeps[replica] = asyncio.create_task(_empty_all(queue, prompts, replica, call, grant))


async def _empty_all(
    queue: Queue, prompts: SharedPrompts, replica: Replica, call: Call, grant: Grant | None
) -> None:
    try:
        while grant:
            try:
                if await prompts.empty(grant, call, replica):
                    queue.scheduler.erased(grant)
            finally:
                queue.release(grant, Outcome.FAILED, Usage())  # It has no answer to learn from.
            grant = queue.scheduler.take_stale(replica)
    finally:
        del _sweeps[replica]
