"""Keep what a stream has said, so that another engine process can continue it.

The continuation is a new request whose prompt ends with the answer so far. Its events are
rewritten to look like the rest of the first stream: the same id, and counts that add up.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping

import orjson

from llama_gateway.api.answers import seams
from llama_gateway.wire import sse
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.sse import EventBatch
from llama_gateway.wire.upstream import Upstream

JSON_TEXT = rb'((?:[^"\\]++|\\.)++)'  # The inside of a JSON string that is not empty.
_IDENTITY = ("id", "created")
_TIMINGS = re.compile(rb',"timings":({[^}]*+})(?=}\n\n)')


class BaseTranscript(ABC):
    end_marker = sse.DONE
    # Each matches an event that holds nothing but text, in that member. Its group is the text.
    text_events: Mapping[str, re.Pattern[bytes]]

    def __init__(self, request: Document) -> None:
        self.request = request
        self.text: list[str] = []
        self.finished = False  # The last event, which has the final counts, has come.
        self.limit: int | None = None
        self.holds_call = False  # A tool call has begun, and waits for the end of the answer.
        self.evades_call = False  # The model has begun prose, though a call is required.
        self.unseen = 0  # The tokens before the first output.
        self._tokens = 0
        self._skimmed = bytearray()  # Text of one member, still escaped, that `note` has not seen.
        self._skimmed_member, self._text_event = next(iter(self.text_events.items()))
        self._skimmed_timings = b""
        self._first: Document | None = None
        self.held: list[Document] = []
        self._timings: Document = {}  # Those of the last output.
        self._earlier: Document | None = None  # The timings from before the seam.
        self._prefill: Document = {}
        self._spent = False  # The limit was reached before the seam, so only the ending is missing.

    @property
    def tokens(self) -> int:
        """The count up to the last output. Text that the engine held back is made again."""
        self._catch_up()
        return self._tokens

    @abstractmethod
    def note(self, event: Document) -> bool:
        """Keep the event's text, and say whether it had any."""

    @abstractmethod
    def event_of(self, member: str, text: str) -> Document:
        """An event that `note` takes, with the text that `text_events` found."""

    @abstractmethod
    def is_closing(self, event: Document) -> bool: ...

    @abstractmethod
    def extended(self) -> Document | None:
        """The members that put the text so far into the request, if that continues it exactly."""

    async def check_seam(self, engine: Upstream, rest: Document) -> Document | None:
        """The members that make `rest` go on exactly on this engine, or None if none can."""
        return await seams.check_prompt(engine, rest)

    def has_begun(self) -> bool:
        return self.tokens > 0

    def heartbeat(self) -> EventBatch:
        """What keeps the connection alive while events are held."""
        return EventBatch(b":\n\n")

    def hold(self, event: Document) -> None:
        self.held.append(event)

    def is_opening(self, event: Document) -> bool:
        return "prompt_progress" in event

    def mend(self, event: Document, *, at_limit: bool) -> None:
        """Correct what is particular to this API, in an event from after the seam."""
        if at_limit:
            for choice in event["choices"]:
                choice["finish_reason"] = "length"

    def prefilled(self, timings: Document) -> None:
        """An earlier attempt did the prefill, so the next one would report it all as cached."""
        self._prefill = {name: timings[name] for name in timings if "predicted" not in name}
        self._mark_seam()

    def skim(self, events: bytes) -> tuple[bytes, int] | None:
        """If these events hold only text, return them without their timings, and their number.

        Nearly all events are such, and keeping their text takes no parsing.
        """
        if self.held or self._prefill or self._earlier is not None or not self._tokens:
            return None
        parts = _TIMINGS.split(events)
        plain = b"".join(parts[::2])
        texts = self._text_event.findall(plain) or self._other_text(plain)
        if not 0 < (tokens := len(texts)) == len(parts) // 2 == plain.count(b"\n") // 2:
            return None
        self._skimmed += b"".join(texts)
        self._skimmed_timings = parts[-2]
        return plain, tokens

    def follow_batch(self, batch: EventBatch, *, keep_timings: bool) -> EventBatch:
        """The end marker is written here, so that an engine that dies before it cuts nothing."""
        self._catch_up()
        records = []
        for record in batch.records:
            records += self.follow(record, keep_timings=keep_timings)
            if self.finished:
                return EventBatch.of(records, self.end_marker)
        return EventBatch.of(records)

    def follow(self, event: Document, *, keep_timings: bool) -> list[Document]:
        """Note an event, and return those that the caller should see now.

        A continuation starts from the last output, and so makes again whatever came after it:
        a token that may begin a stop string, with its log probability, a tool call or a finish
        reason. Such events wait for the next output or the last event, so that none is sent twice.
        """
        closing = self.is_closing(event)
        if self._prefill and not self._earlier and (timings := event.get("timings")):
            _report(event, timings | self._prefill)
        if self._first is None:
            self._first = event
        elif self._earlier is not None:
            if self.is_opening(event) or (self._spent and not closing):
                return []
            self._splice(event, self._first, self._earlier)
        # The gateway asks for timings in every event, even if the caller did not.
        timings = event.get("timings") if keep_timings or closing else event.pop("timings", None)
        self.finished = closing and timings is not None and not self.evades_call
        if self.note(event):
            if not self._tokens:
                self.unseen = timings["predicted_n"] - 1 if timings else 0
            self._timings = timings or self._timings | {"predicted_n": self._tokens + 1}
            self._tokens = self._timings["predicted_n"]
        elif not (self.finished or self.is_opening(event)):
            self.hold(event)
            return []
        if not self.held:
            return [event]
        held, self.held = self.held, []
        return [*held, event]

    def resume(self, limit: int | None, *, can_continue: bool) -> Document | None:
        """The request that gives the rest of the answer, or None if there is no such request."""
        members: Document | None = {}
        if self.has_begun():
            members = self.extended() if can_continue and not self.request.get("grammar") else None
        if members is None or self.finished:
            return None
        self._mark_seam()
        self.limit = limit
        if limit is not None:
            # The engine cannot be asked for no token, so one is made and dropped.
            self._spent, members["n_predict"] = self.tokens >= limit, max(1, limit - self.tokens)
        return self.request | members

    def _other_text(self, events: bytes) -> list[bytes]:
        for member, pattern in self.text_events.items():
            if member != self._skimmed_member and (texts := pattern.findall(events)):
                self._catch_up()
                self._skimmed_member, self._text_event = member, pattern
                return texts
        return []

    def _catch_up(self) -> None:
        if self._skimmed:
            text = orjson.loads(b'"' + self._skimmed + b'"')
            self.note(self.event_of(self._skimmed_member, text))
            self._skimmed.clear()
            self._timings = orjson.loads(self._skimmed_timings)
            self._tokens = self._timings["predicted_n"]

    def _mark_seam(self) -> None:
        self._catch_up()
        self.held.clear()
        self.holds_call = self.evades_call = False
        if self._first is not None:
            self._earlier = self._timings

    def _splice(self, event: Document, first: Document, earlier: Document) -> None:
        event.update((name, first[name]) for name in _IDENTITY if name in first)
        if not earlier:
            return
        if timings := event.get("timings"):
            added = 0 if self._spent else timings["predicted_n"]
            tokens = earlier["predicted_n"] + added
            duration = earlier.get("predicted_ms", 0) + timings["predicted_ms"]
            rates = {
                "predicted_per_token_ms": duration / tokens,
                "predicted_per_second": 1000 * tokens / (duration or 1),
            }
            totals = {"predicted_n": tokens, "predicted_ms": duration}
            _report(event, timings | earlier | totals | rates)
        self.mend(event, at_limit=self._spent)


def _report(event: Document, timings: Document) -> None:
    event["timings"] = timings
    if usage := event.get("usage"):
        prompt, generated = prompt_tokens(timings), timings["predicted_n"]
        usage.update(prompt_tokens=prompt, completion_tokens=generated)
        usage["total_tokens"] = prompt + generated
        usage["prompt_tokens_details"] = {"cached_tokens": timings["cache_n"]}


def prompt_tokens(timings: Document) -> int:
    return int(timings["cache_n"] + timings["prompt_n"])


def extend_prompt(request: Document, text: str) -> Document | None:
    """Continue a request that has a plain prompt instead of messages."""
    match prompt := request.get("prompt", ""):
        case [str() | list() | dict() as only]:  # It is a batch of one prompt.
            return extend_prompt(request | {"prompt": only}, text)
        case str():
            prompt += text
        case {"prompt_string": str(start)}:
            prompt = prompt | {"prompt_string": start + text}
        case list() if any(isinstance(piece, int) for piece in prompt):
            prompt = [*prompt, text]
        case _:
            return None
    # The engine feeds `generation_prompt` to a schema's grammar, which then goes on from there.
    return {"prompt": prompt, "generation_prompt": request.get("generation_prompt", "") + text}
