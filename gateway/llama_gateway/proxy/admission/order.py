"""Which waiting request goes next. docs/scheduling.md gives the reasons."""

from collections.abc import Collection, Sequence

from llama_gateway.proxy.admission.pace import Pace
from llama_gateway.proxy.admission.prefix import shared_tokens
from llama_gateway.proxy.admission.slots import Slots
from llama_gateway.proxy.admission.speed import Speed
from llama_gateway.proxy.admission.ticket import Ticket

MOST_OVERTAKES = 64
_WINDOW = 64  # waiters looked at for one choice
_CPU_STEP_COST = 5.0  # prompt tokens that a CPU prefills in the time of one generated token


def choose(
    waiting: Sequence[Ticket],
    running: Collection[Ticket],
    slots: Slots,
    pace: Pace,
    patience: float,
    now: float,
) -> Ticket | None:
    """None means that everyone does better to wait for a slot that holds their prefix."""
    oldest = waiting[0]
    if oldest.crashes:
        return oldest
    if patience and now - oldest.arrived < 2 * patience:
        # The oldest are about to leave, and would waste their slots. One who stays twice as
        # long as callers usually do has shown patience, and brings the usual order back.
        candidates = waiting[: -_WINDOW - 1 : -1]
    elif oldest.overtaken >= MOST_OVERTAKES:
        return oldest
    else:
        candidates = waiting[:_WINDOW]

    best, best_rank = None, (False, False)
    followers: dict[Ticket, int] = {}
    step_cost = _step_cost(pace.speed(now)) if running else 0
    for ticket in candidates:
        ticket.cached = slots.cached_tokens(ticket.demand.prefix)
        rank = (not ticket.bulk, ticket.cached > 0)
        if _should_follow(ticket, running, followers, pace, step_cost):
            continue
        if best is None or rank > best_rank:
            best, best_rank = ticket, rank
    return best


def _should_follow(
    ticket: Ticket,
    running: Collection[Ticket],
    followers: dict[Ticket, int],
    pace: Pace,
    step_cost: float,
) -> bool:
    """Whether waiting for a running request's slot is quicker than prefilling in another.

    Counts the ticket in `followers` if so, since each follower makes the next one wait longer.
    """
    if not ticket.demand.prefix:
        return False
    for leader in running:
        saved = shared_tokens(ticket.demand.prefix, leader.demand.prefix) - ticket.cached
        if saved <= 0:
            continue
        place = followers.get(leader, 0) + 1
        answer = pace.lengths.expected(leader)
        if place * answer * step_cost < saved:
            followers[leader] = place
            return True
    return False


def _step_cost(speed: Speed) -> float:
    """Prompt tokens that take as long as one generated token."""
    return max(_CPU_STEP_COST, speed.step(1) / speed.prompt_token if speed.prompt_token else 0)
