"""Build from a stream the answer that the engine would have sent whole.

The engine notices a departed caller reliably only while it writes. So the gateway asks for a
stream even when the caller did not, and can then cancel abandoned work.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Self

from llama_gateway.api.answers import openai_events
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.usage import Usage, count, total

# With any of these fields, a stream holds something other than the whole answer does.
_UNEQUAL = ("logprobs", "top_logprobs", "n_probs", "verbose", "response_fields", "return_tokens")


def can_assemble(request: Document) -> bool:
    # A whole answer repeats the text that it continues, which a stream does only with `echo`.
    lacks_start = request.get("continue_final_message") and not request.get("echo")
    return not (request.get("stream") or lacks_start or any(map(request.get, _UNEQUAL)))


@dataclass(slots=True)
class AssembledChoice:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, Document] = field(default_factory=dict)
    finish_reason: str | None = None
    last_output: int = 0  # The number of the last token that gave any output.
    closing: Document = field(default_factory=dict)  # The event that holds the final counts.

    def saw_output(self, event: Document) -> None:
        timings = event.get("timings")
        self.last_output = timings["predicted_n"] if timings else self.last_output + 1


class BaseAssembly(ABC):
    def __init__(self, request: Document) -> None:
        self.request = request
        self.choices: defaultdict[int, AssembledChoice] = defaultdict(AssembledChoice)
        self.latest = AssembledChoice()

    @classmethod
    def start(cls, request: Document) -> Self | None:
        return cls(request) if can_assemble(request) else None

    @abstractmethod
    def note(self, event: Document) -> None: ...

    @abstractmethod
    def answer(self) -> bytes: ...

    def add(self, events: list[Document]) -> None:
        for event in events:
            self.note(event)

    def is_closed(self) -> bool:
        return bool(self.choices) and all(choice.closing for choice in self.choices.values())

    def is_exact(self) -> bool:
        """Say whether the stream held all of the answer.

        If the token limit falls inside a character or a possible stop string, the engine holds
        that text back from a stream and never sends it. A required call is not worth repeating
        for that, since only a stream can be steered into one.
        """
        return self.request.get("tool_choice") == "required" or all(
            choice.finish_reason != "length"
            or choice.last_output >= choice.closing["timings"]["predicted_n"]
            for choice in self.choices.values()
        )

    def usages(self) -> list[Usage]:
        usages = [Usage(generated=choice.last_output) for choice in self.choices.values()]
        for usage, choice in zip(usages, self.choices.values(), strict=True):
            openai_events.read_usage(usage, choice.closing)
        return usages

    def closing(self) -> Document:
        """The answer's last event, with the usage of all choices. The engine's has the first's."""
        first = self.in_order()[0][1].closing
        if len(self.choices) == 1:
            return first
        per_prompt = count(self.request, "n_cmpl") or count(self.request, "n") or 1
        usage = total(self.usages(), per_prompt)
        return first | {"usage": first["usage"] | openai_events.usage_fields(usage)}

    def in_order(self) -> list[tuple[int, AssembledChoice]]:
        return sorted(self.choices.items())
