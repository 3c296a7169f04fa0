"""The scheduler's record of one request, from its submission to its release."""

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling.types import Isolation, Ticket

_SHORTEST_PROMPT = 16  # Starting any request costs about as much as this many prompt tokens.


class Grant:
    """Only the scheduler writes it. Others read `ticket`, `started`, `refusal` and its slot."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket, self.demand = ticket, ticket.demand
        self.isolated = ticket.isolation is not Isolation.NONE
        self.leads = self.isolated or ticket.interrupted  # Its caller may be in mid-answer.
        self.started: float | None = None
        self.refusal: GatewayError | None = None
        self.id_slot: int | None = None  # The slot to name, or None if the engine chooses.
        self.slot_text = ""  # The prompt that its named slot held, if that is of use to it.
        self.overtaken = 0  # How many requests have started out of turn before it.
        self.reserved = 0  # Its tokens of a shared cache.
        self.cached = ticket.stored  # The prompt tokens that it need not prefill.
        self.prefilled = 0
        self.sent: float | None = None  # None while it may be waiting for a copy of its prefix.
        self.first_token: float | None = None
        self.generated = 0  # An estimate, until the engine gives its own count at release.

    @property
    def prompt_left(self) -> int:
        if self.first_token is not None:
            return 0
        return max(_SHORTEST_PROMPT, self.demand.prompt - self.cached) - self.prefilled
