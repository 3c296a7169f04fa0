"""Read an attempt's event stream. Each read becomes one batch of events, and is accounted once."""

import re
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from llama_gateway.calls.admission import Admission
from llama_gateway.errors import BackendError, GatewayError, unavailable
from llama_gateway.replicas.attempt import OVERFLOW, Attempt, AttemptError
from llama_gateway.replicas.crashes import Failure
from llama_gateway.replicas.replica import Replica
from llama_gateway.wire import sse
from llama_gateway.wire.dialect import Assembly, Document, Transcript
from llama_gateway.wire.sse import EventBatch
from llama_gateway.wire.types import Head, Outlet, Reply, json_reply
from llama_gateway.wire.usage import Usage, count, total

_PROGRESS = b'"prompt_progress":'
_COUNTS = re.compile(rb'"(timings|usage)"')
_UNSTREAMABLE = "Invalid diff"  # The engine's parser has revised text that it already sent.
_FIRST_TOKENS = 4  # These may hold no text, and an answer of so few ends before a tick could pay.
_HEARTBEAT_SECONDS = 5.0
_NO_CALL = (
    "The model wrote text, though 'tool_choice' requires a call. Send the request again, or ask "
    "for the call in the prompt too."
)
_OUTGROWN = (
    "This answer has outgrown its part of the shared context, and cannot be paused. "
    "Set max_tokens, which reserves room for it, and send the request again."
)


class SaveFirstError(Exception):
    """Stops an attempt at its first token, because the engine can save only an idle slot."""


class EventReader:
    def __init__(
        self,
        attempt: Attempt,
        replica: Replica,
        admission: Admission,
        transcript: Transcript | None,
        assembly: Assembly | None,
        observe_gaps: Callable[[float, int], None],
    ) -> None:
        """`observe_gaps` is given the seconds since the last tokens, and how many came in them."""
        self.first_timings: Document = {}  # They say how the prefill went.
        self.outlet: Outlet | None = None  # With one, plain text bypasses `read`.
        self._attempt = attempt
        self._replica = replica
        self._admission = admission
        self._transcript = transcript
        self._assembly = assembly
        self._observe_gaps = observe_gaps
        self._dialect = attempt.call.dialect
        asked = attempt.call.document or {}
        self._keeps_timings = bool(assembly or asked.get("timings_per_token"))
        self._keeps_progress = bool(not assembly and asked.get("return_progress"))
        self._framer = sse.Framer()
        self._error: Document | None = None  # It is raised after the events that came before it.
        self._has_room = True  # A shared cache can hold the answer as it grows.
        self._last_token = self._last_prefill = 0.0
        self._prefilled = Usage()  # This is what the engine's reports of progress have said.
        self._last_heartbeat = attempt.began
        self._tokens = 0  # An estimate, until the backend gives its own.
        self._usages: dict[int, Usage] = {}
        self._choice = 0
        self._unfinished_choices = attempt.call.choices
        self._latest: deque[bytes] = deque(maxlen=2)  # Some servers add [DONE] to any API's ending.

    @property
    def usage(self) -> Usage:
        reported = [each for each in self._usages.values() if each.prompt or each.generated]
        choices = self._assembly.usages() if self._assembly else reported
        call = self._attempt.call
        usage = Usage(generated=call.earlier_tokens + self._tokens)
        if choices:
            usage = total(choices, call.demand.choices)
        if self._transcript:  # The counts of skimmed events are not tallied.
            usage.generated = max(usage.generated, self._transcript.tokens)
        if not usage.prompt:  # The counts come last, but an answer that is cut had a prompt too.
            seen = replace(self._prefilled)
            seen.read_timings({"timings": self.first_timings or None})
            usage.prompt = max(0, seen.prompt - call.earlier_tokens)
            usage.cached = min(seen.cached, usage.prompt)
        return usage

    @property
    def last_output(self) -> float:
        return self._last_token or self._last_prefill

    async def read(self) -> EventBatch | None:
        """The next events, or None after the last. An error event raises BackendError."""
        transcript = self._transcript
        while not (transcript and transcript.finished):
            if self._error is not None:
                raise self._failure(self._error)
            if not self._has_room:
                raise _pause()
            if transcript and transcript.evades_call:
                raise AttemptError(Failure.PROSE, GatewayError(502, "no_tool_call", _NO_CALL))
            if data := await self._attempt.read(self._bypass if self.outlet else None):
                events = self._framer.feed(data)
            elif self._framer.pending.strip() and sse.is_whole(self._framer.pending):
                events = self._framer.feed(b"\n\n")  # The last event lacks its blank line.
            elif transcript or not self._has_closed():
                raise await self._attempt.broken()
            else:
                break
            if plain := self._skim(events):
                return EventBatch(plain)
            if events and (batch := self._examine(events)):
                return batch
            if transcript and transcript.holds_call and self._is_heartbeat_due():
                return transcript.heartbeat()
        self._attempt.complete = not self._assembly
        return None

    async def assemble(self, head: Head, deadline: float | None) -> Reply:
        """Read all of the stream, and give the answer that the engine would have sent whole."""
        assembly, attempt = self._assembly, self._attempt
        assert assembly is not None
        self.outlet = Outlet(lambda: True, lambda events: assembly.add(sse.records(events)))
        try:
            while batch := await self.read():
                assembly.add(batch.records)
        except BackendError as error:
            return json_reply(error.as_json(), error.status)
        if not assembly.is_closed():
            raise await attempt.broken()
        now = time.monotonic()
        has_time_to_repeat = deadline is None or deadline - now > now - attempt.began
        if not assembly.is_exact() and has_time_to_repeat:
            message = "The engine's stream ended early. Send the request again."
            raise AttemptError(Failure.INEXACT, GatewayError(502, "bad_backend_answer", message))
        attempt.complete = True
        head.headers["Content-Type"] = "application/json; charset=utf-8"
        head.headers.popall("X-Accel-Buffering", None)
        return Reply(200, head.headers, assembly.answer())

    def _bypass(self, data: bytes) -> bool:
        """Send plain text on from the socket's callback. Nearly every token goes this way."""
        outlet, is_whole = self.outlet, data.endswith(b"\n\n") and not self._framer.pending
        if not (outlet and is_whole and outlet.is_free() and (plain := self._skim(data))):
            return False
        outlet.write(plain)
        if not self._has_room:
            raise _pause()
        return True

    def _skim(self, events: bytes) -> bytes | None:
        """What this returns is in the transcript, so it must be sent even if a pause follows."""
        if not (plain := self._transcript and self._transcript.skim(events)):
            return None
        self._account(plain[1])
        return events if self._keeps_timings else plain[0]

    def _is_heartbeat_due(self) -> bool:
        """A long call is held back for minutes, and proxies close a stream that is silent."""
        if is_due := self._last_token - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = self._last_token
        return is_due

    def _examine(self, events: bytes) -> EventBatch:
        """Account for events of any kind, and return those that the caller should see."""
        events, self._error = sse.find_error(events)
        batch = output = EventBatch(events)
        if _PROGRESS in events:
            output = self._without_progress(batch)
            batch = batch if self._keeps_progress else output
        if sse.has_data(output):
            if not self._last_token:
                timings = (record.get("timings") for record in output.records)
                self.first_timings = next(filter(None, timings), {})
            self._account(self._dialect.count_tokens(output) if self._last_token else 1)
            if not self._has_room:
                raise _pause()
        if not sse.has_data(batch):
            return batch
        if self._transcript:
            batch = self._transcript.follow_batch(batch, keep_timings=self._keeps_timings)
            if not self._assembly and self._transcript.has_begun():
                self._attempt.allow_ticks(streamed=True)
        else:
            self._latest.append(batch)
            if self._dialect.choice_end:
                self._unfinished_choices -= len(self._dialect.choice_end.findall(batch))
        if not self._assembly and (self._attempt.call.demand.slots > 1 or _COUNTS.search(batch)):
            self._tally(batch)  # Parsing every event would double its cost, and few hold counts.
        return batch

    def _without_progress(self, batch: EventBatch) -> EventBatch:
        self._replica.watchdog.progressed()
        output = []
        for event in sse.split(batch):
            if _PROGRESS not in event:
                output.append(event)
                continue
            progress = next(iter(sse.records(event)), {}).get("prompt_progress")
            if tokens := count(progress, "total"):
                cached, done = count(progress, "cache"), count(progress, "processed")
                self._prefilled, self._last_prefill = Usage(done, cached), time.monotonic()
                self._admission.on_prefill(cached / tokens, done / tokens)
        return EventBatch(b"".join(output))

    def _account(self, tokens: int) -> None:
        self._replica.watchdog.progressed()
        if not tokens:
            return
        now = time.monotonic()
        if self._last_token:
            self._observe_gaps(now - self._last_token, tokens)
        elif self._admission.on_first_token(self.first_timings, self._replica):
            raise SaveFirstError
        self._has_room = self._admission.on_tokens(tokens)
        if not self._last_token:
            self._attempt.first_token = now
        self._last_token = now
        if self._tokens < _FIRST_TOKENS <= self._tokens + tokens:
            self._attempt.allow_ticks(streamed=not self._assembly)
        self._tokens += tokens

    def _tally(self, batch: EventBatch) -> None:
        """Each choice of a stream reports its own counts."""
        # Under a transcript there is one choice, and each count includes the ones before.
        for record in batch.records[-1:] if self._transcript else batch.records:
            if (choice := self._dialect.choice_of(record)) is not None:
                self._choice = choice
            self._dialect.read_usage(self._usages.setdefault(self._choice, Usage()), record)

    def _has_closed(self) -> bool:
        """Say whether the API's closing event came, without which the answer is not whole."""
        last_event = self._dialect.last_event
        if last_event is None or self._unfinished_choices <= 0:
            return True
        return any(map(last_event.search, self._latest))

    def _failure(self, fields: Document) -> Exception:
        error = BackendError(fields)
        if self._replica.engine and error.message.startswith(OVERFLOW):
            return AttemptError(Failure.OVERFLOW, error)
        if self._assembly and error.message.startswith(_UNSTREAMABLE):
            return AttemptError(Failure.INEXACT, error)
        return error


def _pause() -> AttemptError:
    return AttemptError(Failure.PAUSED, unavailable("context_full", _OUTGROWN))
