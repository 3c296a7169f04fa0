"""Which waiting request goes next. docs/scheduling.md gives the reasons."""

from collections.abc import Collection, Sequence

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.prefix import shared_tokens
from llama_gateway.scheduling.slots import Slots
from llama_gateway.scheduling.throughput import Throughput
from llama_gateway.scheduling.tracker import Tracker

MOST_OVERTAKES = 64
_WINDOW = 64  # One choice considers at most this many waiting requests.
_CPU_STEP_COST = 5.0  # A CPU prefills this many prompt tokens in the time of one decode step.


def choose(
    waiting: Sequence[Grant],
    running: Collection[Grant],
    slots: Slots,
    tracker: Tracker,
    caller_timeout: float,
    now: float,
    copies_prompts: bool,
) -> Grant | None:
    """Return None if every candidate does better to wait for a slot that holds its prefix."""
    oldest = waiting[0]
    if oldest.isolated:
        return oldest
    if caller_timeout and now - oldest.ticket.arrived < 2 * caller_timeout:
        # Use LIFO: the oldest callers are about to time out, and would waste their slots. FIFO
        # returns once a caller has waited for twice the usual timeout.
        candidates = waiting[: -_WINDOW - 1 : -1]
    elif oldest.overtaken >= MOST_OVERTAKES:
        return oldest
    else:
        candidates = waiting[:_WINDOW]

    best, best_rank = None, (False, False)
    followers: dict[Grant, int] = {}
    step_cost = _step_cost(tracker.throughput(now)) if running else 0
    for grant in candidates:
        grant.cached = max(slots.cached_tokens(grant.demand.prefix), grant.ticket.stored)
        rank = (not grant.ticket.bulk, grant.cached > 0)
        if not copies_prompts and _should_follow(grant, running, followers, tracker, step_cost):
            continue
        if best is None or rank > best_rank:
            best, best_rank = grant, rank
    return best


def _should_follow(
    grant: Grant,
    running: Collection[Grant],
    followers: dict[Grant, int],
    tracker: Tracker,
    step_cost: float,
) -> bool:
    """Whether waiting for a running request's slot is quicker than prefilling in another.

    Counts the grant in `followers` if so, since each follower makes the next one wait longer.
    """
    if not grant.demand.prefix:
        return False
    for leader in running:
        saved = shared_tokens(grant.demand.prefix, leader.demand.prefix) - grant.cached
        if saved <= 0:
            continue
        place = followers.get(leader, 0) + 1
        answer = tracker.lengths.expected(leader)
        if place * answer * step_cost < saved:
            followers[leader] = place
            return True
    return False


def _step_cost(throughput: Throughput) -> float:
    """How many prompt tokens take as long as one decode step."""
    return max(
        _CPU_STEP_COST,
        throughput.step(1) / throughput.prompt_token if throughput.prompt_token else 0,
    )
