"""The scheduler's record of one request, from its submission to its release."""

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling.slots import Slot
from llama_gateway.scheduling.types import Isolation, Ticket


class Grant:
    """Only the scheduler writes it. Others read `ticket`, `started`, `refusal` and its slot."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket, self.demand = ticket, ticket.demand
        self.isolated = ticket.isolation is not Isolation.NONE
        self.started: float | None = None
        self.refusal: GatewayError | None = None
        self.overtaken = 0  # How many later requests have started before it.
        self.cached = 0  # The prompt tokens that it is expected to find in its slot.
        self.slot: Slot | None = None
        self.placed = False  # The engine is told to use `slot`. Otherwise `slot` is a guess.
        self.slot_text = ""  # The prompt that its named slot held, if that is of use to it.
        self.reserved = 0  # Its tokens of a shared cache.
        self.first_token: float | None = None
        self.last_token = 0.0
        self.generated = 0  # An estimate, until the engine gives its own count at release.
        self.generation_seconds: float | None = None
        self.may_linger = not ticket.reports_progress  # The engine may not notice a disconnect.

    @property
    def id_slot(self) -> int | None:
        """The slot to name to the engine, or None if the engine chooses."""
        return self.slot.number if self.placed and self.slot else None
