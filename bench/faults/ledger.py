"""What became of each request, judged by what its caller saw."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from llama_gateway.settings import Settings
from llama_gateway.tools.load.result import ERROR_EVENT, GAVE_UP, UNFINISHED, Result

HANG = 90  # seconds without an ending


@dataclass(frozen=True)
class Fault:
    """From the signal until the engine was gone, on the clock of the results."""

    kind: str
    began: float
    ended: float


@dataclass(frozen=True)
class Request:
    id: str
    stream: bool
    tokens: int  # exactly this many make a whole answer
    patience: float  # below HANG for a caller that leaves on purpose
    result: Result


class Fate(StrEnum):
    ANSWERED = "Answered in full"
    LEFT = "The caller left"
    CUT_WITH_ERROR = "Stream cut, with an error event"
    CUT = "Stream cut, without one"
    TWO_CRASHES = "Refused after running in two crashes"
    DRAIN_ENDED = "Refused when the drain ran out"
    LOST = "Failed with nothing received"
    LOOKS_WHOLE = "Cut, but looks whole"
    HUNG = "Hung"


FORBIDDEN = (Fate.LOST, Fate.LOOKS_WHOLE, Fate.HUNG)


def fate(request: Request, faults: Sequence[Fault]) -> Fate:
    result = request.result
    if result.error == GAVE_UP:
        return Fate.HUNG if request.patience >= HANG else Fate.LEFT
    if result.ok:
        # A replay that was joined to a begun stream would show as more events than tokens.
        whole = len(result.token_times) <= request.tokens == result.counted_tokens
        return Fate.ANSWERED if whole else Fate.LOOKS_WHOLE
    if result.status == 200 and result.error == UNFINISHED and not result.dropped:
        return Fate.LOOKS_WHOLE
    if result.status == 200 and request.stream:
        return Fate.CUT_WITH_ERROR if result.error == ERROR_EVENT else Fate.CUT
    if result.code == "shutting_down" and result.seconds >= Settings().drain_timeout:
        return Fate.DRAIN_ENDED
    # The server's excuse counts only where our own record of the faults bears it out.
    met = sum(each.began <= result.ended and result.started <= each.ended for each in faults)
    return Fate.TWO_CRASHES if result.code == "engine_crashed" and met >= 2 else Fate.LOST
