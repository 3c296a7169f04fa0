"""One request for a slot, from its submission to its release."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling.types import Demand, Handle, Isolation

_SHORTEST_PROMPT = 16  # Starting any request costs about as much as this many prompt tokens.


@dataclass(eq=False, slots=True)
class Grant:
    """A replay has a new grant with the same arrival time."""

    demand: Demand
    arrived: float
    deadline: float | None = None
    streaming: bool = False  # The deadline is then for the first token.
    reports_progress: bool = True  # False where the backend sends its answer whole.
    bulk: bool = False  # One item of a batch, which yields to its caller's other requests.
    accepted: bool = False  # It was let in before, so a full queue does not refuse it.
    isolation: Isolation = Isolation.NONE
    interrupted: bool = False  # The engine died under it, whoever was to blame.
    culprit_of: int | None = None  # The place of the replica that it has probably crashed.
    least_answer: int = 0  # Tokens to reserve at least, after it outgrew a shared cache.
    stored: int = 0  # The tokens of its prompt that can be restored instead of prefilled.
    caller: str = ""  # The identity of its key, or its user. All without either are one.
    # Tests of a replica, most important first. Each applies only if some replica passes it.
    needs: tuple[Callable[[Handle], bool], ...] = ()

    # Only the scheduler writes the rest.
    started: float | None = None
    refusal: GatewayError | None = None
    replica: Handle = None
    id_slot: int | None = None  # The slot to name, or None if the engine chooses.
    evicted: Demand | None = None  # The last request of its named slot, or None if that is empty.
    overtaken: int = 0  # How many requests have started out of turn before it.
    reserved: int = 0  # Its tokens of a shared cache.
    cached: int = 0  # The prompt tokens that it need not prefill.
    prefilled: int = 0
    counted: int = 0  # The engine's count of its prompt, which comes with the first token.
    sent: float | None = None  # None while it may not have reached its slot.
    first_token: float | None = None
    generated: int = 0  # An estimate, until the engine gives its own count at release.
    isolated: bool = field(init=False)
    leads: bool = field(init=False)  # It goes first, since its caller may be in mid-answer.

    def __post_init__(self) -> None:
        self.isolated = self.isolation is not Isolation.NONE
        self.leads = self.isolated or self.interrupted
        self.cached = self.stored

    @property
    def tokens(self) -> int:
        """What it holds of the KV cache, or will once it is prefilled."""
        return (self.counted or self.demand.prompt) + self.generated

    @property
    def most_prompt(self) -> int:
        """The tokens to reserve for its prompt in a shared cache."""
        return self.counted or self.demand.prompt + self.demand.margin

    @property
    def timeout(self) -> float:
        return math.inf if self.deadline is None else self.deadline - self.arrived

    @property
    def slot_is_own(self) -> bool:
        """Whether its slot certainly holds a prompt that it may share."""
        return self.evicted is not None and self.evicted.sharing == self.demand.sharing

    @property
    def prompt_left(self) -> int:
        if self.first_token is not None:
            return 0
        return max(_SHORTEST_PROMPT, self.demand.prompt - self.cached) - self.prefilled
