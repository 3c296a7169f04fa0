"""What sending a request needs to know about its API. The modules of `api/` fill it in."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, Protocol

import orjson

from llama_gateway.errors import GatewayError
from llama_gateway.wire import sse
from llama_gateway.wire.sse import EventBatch
from llama_gateway.wire.upstream import Upstream
from llama_gateway.wire.usage import Usage, total

Document = dict[str, Any]
# The spellings of the limit on an answer's tokens. Of several, llama-server takes the first.
LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")

# This finds a flat object, or one with one more level inside, without parsing the whole answer.
_COUNTS = re.compile(rb'"(timings|usage)":\s*(\{(?:[^{}]|\{[^{}]*\})*\})')
_TIMINGS = re.compile(rb'"timings":\s*\{[^{}]*\}')
_END_BYTES = 4096


class Assembly(Protocol):
    """Builds from a stream the answer that the engine would have sent whole."""

    def add(self, events: list[Document]) -> None: ...

    def is_closed(self) -> bool: ...

    def is_exact(self) -> bool: ...

    def usages(self) -> list[Usage]: ...

    def answer(self) -> bytes: ...


class Transcript(Protocol):
    """Keeps what a stream has said, so that another process can continue it."""

    finished: bool
    holds_call: bool
    evades_call: bool

    @property
    def tokens(self) -> int: ...

    def skim(self, events: bytes) -> tuple[bytes, int] | None: ...

    def follow_batch(self, batch: EventBatch, *, keep_timings: bool) -> EventBatch: ...

    def prefilled(self, timings: Document) -> None: ...

    def resume(self, limit: int | None, *, can_continue: bool) -> Document | None: ...

    def heartbeat(self) -> EventBatch: ...

    def has_begun(self) -> bool: ...

    async def check_seam(self, engine: Upstream, rest: Document) -> Document | None: ...


@dataclass(frozen=True, kw_only=True)
class Dialect:
    read_usage: Callable[[Usage, Document], None]
    error_event: Callable[[GatewayError], bytes]
    closing: re.Pattern[bytes]  # Matches the events that end a stream and hold no token.
    # A stream is whole once `last_event` has come, or a `choice_end` for each of its choices.
    last_event: re.Pattern[bytes] | None  # It is None where the API is unknown.
    choice_end: re.Pattern[bytes] | None
    choice_of: Callable[[Document], int | None]  # None means the choice of the event before.
    generates: bool = False  # It answers with tokens, so it takes a limit on them.
    extensible: bool = False  # Its bodies take llama.cpp's own fields, such as `id_slot`.
    # Starts an assembly for a request, unless its stream would differ from its whole answer.
    assemble: Callable[[Document], Assembly | None] = lambda document: None
    # Starts a transcript of a request that has one prompt and one choice.
    transcribe: Callable[[Document], Transcript | None] = lambda document: None
    # Gives the exact text that the engine will tokenize, where that can be known.
    render: Callable[[Upstream, Document, str], Awaitable[str | None]] | None = None

    def count_tokens(self, events: bytes) -> int:
        return sum(map(sse.has_data, filterfalse(self.closing.match, sse.split(events))))

    def usage_of(self, body: bytes, per_prompt: int = 1) -> Usage:
        """A whole answer may be megabytes of vectors, so look for counts first at its ends."""
        ends = body if len(body) < 2 * _END_BYTES else body[:_END_BYTES] + body[-_END_BYTES:]
        usage = self._usage_in(ends)
        # /completion puts probabilities after its counts, and answers several choices as a list.
        may_lie_deeper = self.generates and (not usage.prompt or body.startswith(b"["))
        if may_lie_deeper and (choices := [*map(self._usage_in, _TIMINGS.findall(body))]):
            return total(choices, per_prompt) if len(choices) > 1 else choices[0]
        return usage

    def _usage_in(self, part: bytes) -> Usage:
        usage = Usage()
        for name, text in _COUNTS.findall(part):
            try:
                self.read_usage(usage, {name.decode(): orjson.loads(text)})
            except orjson.JSONDecodeError:
                continue
        return usage
