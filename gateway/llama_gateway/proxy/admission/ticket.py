"""One request's place in a queue, and then its lease on a slot."""

import asyncio
from dataclasses import dataclass, field

from llama_gateway.proxy.admission.demand import Demand
from llama_gateway.proxy.admission.slots import Slot
from llama_gateway.proxy.usage import Usage


@dataclass(eq=False, slots=True)
class Ticket:
    demand: Demand
    arrived: float
    deadline: float | None = None
    streaming: bool = False  # then the deadline is for the first token
    bulk: bool = False
    accepted: bool = False  # it was let in before, so a full queue does not turn it away
    body: bytes = b""
    crashes: int = 0  # that its body has run in, where that makes it a suspect
    least_answer: int = 0  # tokens to reserve at least, after an overflow

    # The queue's own.
    turn: asyncio.Future[None] | None = None
    overtaken: int = 0
    cached: int = 0  # prompt tokens that it is expected to find in its slot
    slot: Slot | None = None
    placed: bool = False  # the engine is told to use `slot`; otherwise that is a guess

    # The current attempt.
    started: float | None = None
    first_token: float | None = None
    last_token: float = 0.0
    usage: Usage = field(default_factory=Usage)
    on_backend: bool = False  # it waits for the backend, rather than for its own caller
    may_linger: bool = False  # the backend might not notice if it were abandoned now
