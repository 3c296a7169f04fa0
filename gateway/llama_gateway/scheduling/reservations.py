"""Divide a KV cache that the slots share, since an overflow fails every running request."""

from dataclasses import replace

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.types import Capacity, Demand

_UNKNOWN_ANSWER = 256  # A request without max_tokens reserves at least this many tokens.
_UNSEEN_SECONDS = 0.5  # The engine may write for this long before we have read it and stopped it.
_UNSEEN_TOKENS = 16


def fit(demand: Demand, capacity: Capacity, *, counted: bool) -> Demand:
    """Cap a demand at what the engine can hold. `counted` means that `demand.prompt` is exact."""
    if not (context := capacity.context):
        return demand
    room = context * demand.slots // demand.choices
    if demand.choices > capacity.slots or demand.prompt > room * (1 if counted else 2):
        # The engine will refuse it at once.
        return Demand(
            limit=1, scope=demand.scope, adapter=demand.adapter, placeable=demand.placeable
        )
    if demand.prompt <= room and (demand.limit or 0) <= context:
        return demand
    limit = demand.limit and min(demand.limit, context)
    return replace(demand, prompt=min(demand.prompt, room), limit=limit)


def first_reservation(grant: Grant, capacity: Capacity, longest_answer: int) -> int:
    """Tokens for its prompts and answers. An answer that we cannot watch may take all it can."""
    demand, answer = grant.demand, grant.demand.limit
    if answer is None:
        watched = grant.reports_progress
        answer = max(_UNKNOWN_ANSWER, longest_answer) if watched else capacity.context
    answer = max(answer, grant.least_answer)
    return min(grant.most_prompt + answer * demand.slots, _most(grant, capacity))


def growth(grant: Grant, capacity: Capacity, now: float) -> int:
    """The tokens to add to its reservation, so that this stays ahead of its answer."""
    if grant.demand.limit is not None:
        return 0
    seconds = max(now - (grant.first_token or now), _UNSEEN_SECONDS / 4)
    unseen = int(grant.generated / seconds * _UNSEEN_SECONDS) + _UNSEEN_TOKENS * grant.demand.slots
    needed = min(grant.most_prompt + grant.generated + unseen, _most(grant, capacity))
    return needed - grant.reserved


def _most(grant: Grant, capacity: Capacity) -> int:
    return capacity.context * grant.demand.slots
