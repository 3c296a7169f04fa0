"""Requests to count, in each API, whose right answers follow from arithmetic."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

Document = dict[str, Any]


class Api(StrEnum):
    CHAT = "/v1/chat/completions"
    COMPLETIONS = "/v1/completions"
    NATIVE = "/completion"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"
    LMI = "/invocations"

    @property
    def converses(self) -> bool:
        return self in (Api.CHAT, Api.RESPONSES, Api.MESSAGES)


class Ending(StrEnum):
    LIMIT = "the token limit"
    STOP = "a stop string"
    OWN = "the model's own end"


# What each API calls an ending. One that is missing cannot be asked for there.
_FINISH = {
    Api.CHAT: {Ending.LIMIT: "length", Ending.STOP: "stop", Ending.OWN: "stop"},
    Api.COMPLETIONS: {Ending.LIMIT: "length", Ending.STOP: "stop"},
    Api.NATIVE: {Ending.LIMIT: "limit", Ending.STOP: "word"},
    Api.RESPONSES: {Ending.LIMIT: "incomplete", Ending.OWN: "completed"},
    Api.MESSAGES: {
        Ending.LIMIT: "max_tokens",
        Ending.STOP: "stop_sequence",
        Ending.OWN: "end_turn",
    },
    Api.LMI: {Ending.LIMIT: "length", Ending.STOP: "stop_sequence"},
}
_NUMBERS = 9  # An answer counts this many.
_ROOM = 64  # A limit that no right answer reaches.


def _count(first: int, last: int) -> str:
    return ", ".join(map(str, range(first, last + 1)))


@dataclass(frozen=True)
class Question:
    api: Api
    first: int
    ending: Ending
    stream: bool

    @property
    def text(self) -> str:
        """The right answer."""
        return ("" if self.api.converses else " ") + _count(self.first, self._last)

    @property
    def finish(self) -> str | None:
        """A whole LMI answer gives none, unless it is asked in a way that cannot continue."""
        return None if self.api is Api.LMI and not self.stream else _FINISH[self.api][self.ending]

    @property
    def _last(self) -> int:
        return self.first + _NUMBERS - 1

    def body(self) -> Document:
        # In the model's vocabulary, each digit, comma and space is a token.
        limit = len(self.text) if self.ending is Ending.LIMIT else _ROOM
        # The engine holds text back while it may begin this, so seams fall inside it too.
        stop = [f", {self._last + 1}"] if self.ending is Ending.STOP else []
        prompt = _count(self.first - 8, self.first - 1) + ","
        goal = self._last if self.ending is Ending.OWN else 90
        messages = [
            {"role": "user", "content": "Count from 11 to 15."},
            {"role": "assistant", "content": _count(11, 15)},
            {"role": "user", "content": f"Count from {self.first} to {goal}."},
        ]
        common = {"model": "any", "temperature": 0, "stream": self.stream}
        if self.stream and self.api in (Api.CHAT, Api.COMPLETIONS):
            common["stream_options"] = {"include_usage": True}
        match self.api:
            case Api.CHAT:
                return common | {"messages": messages, "max_tokens": limit, "stop": stop}
            case Api.COMPLETIONS | Api.NATIVE:
                return common | {"prompt": prompt, "max_tokens": limit, "stop": stop}
            case Api.RESPONSES:
                return common | {"input": messages, "max_output_tokens": limit}
            case Api.MESSAGES:
                return common | {"messages": messages, "max_tokens": limit, "stop_sequences": stop}
            case Api.LMI:
                parameters = {"max_new_tokens": limit, "stop": stop}
                return {"inputs": prompt, "parameters": parameters, "stream": self.stream}


def every_question(apis: list[Api], firsts: dict[Ending, int]) -> list[Question]:
    return [
        Question(api, firsts[ending], ending, stream)
        for api in apis
        for ending in _FINISH[api]
        for stream in (True, False)
    ]
