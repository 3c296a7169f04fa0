"""The order in which waiting requests are offered a slot. docs/scheduling.md gives the reasons."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.lengths import Lengths
from llama_gateway.scheduling.line import Line
from llama_gateway.scheduling.prefix import shared_tokens
from llama_gateway.scheduling.throughput import Throughput

MOST_OVERTAKES = 64
_CPU_STEP_COST = 5.0  # A CPU prefills this many prompt tokens in the time of one decode step.


def candidates(
    line: Line, timeout: Callable[[Grant], float], cached: Callable[[Grant], int]
) -> Iterator[Grant]:
    if line.replays:
        yield line.replays[0]
        return
    oldest = next(iter(line.set_aside), None)
    if oldest and timeout(oldest) == oldest.ticket.timeout:  # We no longer expect it to leave.
        yield oldest
    for window in line.windows():
        # Among one caller's requests, batch items yield, and a prefix in an idle slot goes first.
        yield from sorted(
            window, key=lambda g: () if is_starved(g) else (g.ticket.bulk, not cached(g))
        )
    if oldest and not line.first:
        yield next(reversed(line.set_aside))


def is_starved(grant: Grant) -> bool:
    return grant.overtaken >= MOST_OVERTAKES


def should_follow(
    grant: Grant,
    running: Collection[Grant],
    followers: Counter[Grant],
    lengths: Lengths,
    throughput: Throughput,
) -> bool:
    """Whether waiting for a running request's slot is quicker than prefilling in another.

    Counts the grant in `followers` if so, since each follower makes the next one wait longer.
    """
    if not grant.demand.prefix or is_starved(grant):
        return False
    measured = throughput.prompt_token and throughput.decode(1, 1) / throughput.prompt_token
    for leader in running:
        saved = shared_tokens(grant.demand.prefix, leader.demand.prefix) - grant.cached
        steps = (followers[leader] + 1) * lengths.expected(leader)
        if steps * max(_CPU_STEP_COST, measured) < saved:
            followers[leader] += 1
            return True
    return False
