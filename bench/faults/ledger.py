"""What became of each request, judged by what its caller saw."""

import time
from dataclasses import dataclass, field
from enum import StrEnum

from bench.faults.answers import Answer
from bench.faults.questions import Question

HANG = 90  # seconds without an ending
_FOR_LOAD = (429, 504)


@dataclass(frozen=True)
class Fault:
    """From the signal until the engine was gone."""

    kind: str
    began: float
    ended: float
    streams: int  # Those that had begun and not ended at the signal.


@dataclass
class Request:
    id: str
    client: str
    question: Question
    unbroken: Answer | None = None
    leaves_after: int | None = None  # This many events, for a caller that leaves on purpose.
    deadline: int | None = None  # The seconds that it tells the gateway it will wait.
    started: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    events: int = 0
    answer: Answer | None = None
    error: str | None = None
    status: int | None = None
    reason: str | None = None  # The message of a refusal.

    @property
    def seconds(self) -> float:
        return (self.ended or time.perf_counter()) - self.started

    def met(self, fault: Fault) -> bool:
        return self.started <= fault.began <= self.started + self.seconds


class Fate(StrEnum):
    RIGHT = "Whole and right"
    LEFT = "The caller left"
    REFUSED = "Refused for load, with a reason"
    CUT = "Stream cut, with an error"
    LOST = "Failed with nothing received"
    WRONG_TEXT = "No error, but the wrong text"
    WRONG_FINISH = "No error, but the wrong finish reason"
    WRONG_USAGE = "No error, but the wrong usage"
    WRONG_IDENTITY = "No error, but a second id or opening"
    HUNG = "Hung"


def fate(request: Request) -> Fate:
    """Text and finish reason are judged by the question, and the rest by an unbroken answer."""
    question, answer = request.question, request.answer
    if request.ended is None or request.seconds >= HANG:
        return Fate.HUNG
    if request.error and request.events:
        return Fate.CUT
    if request.error:
        return Fate.REFUSED if request.status in _FOR_LOAD and request.reason else Fate.LOST
    if answer is None:
        return Fate.LEFT
    checks = {
        Fate.WRONG_TEXT: answer.text == question.text,
        Fate.WRONG_FINISH: answer.finishes == ((question.finish,) if question.finish else ()),
        Fate.WRONG_USAGE: answer.usages == (request.unbroken or answer).usages,
        Fate.WRONG_IDENTITY: answer.ids <= 1 and answer.openings <= 1,
    }
    return next((wrong for wrong, holds in checks.items() if not holds), Fate.RIGHT)
