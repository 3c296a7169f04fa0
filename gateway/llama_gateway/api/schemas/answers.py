"""Hold a finished answer against the constraints that the engine could not enforce."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import orjson

from llama_gateway.api.answers.observers import Observer, Output, records_of
from llama_gateway.api.schemas.rewrite import MALFORMED, Checked, refusal
from llama_gateway.api.schemas.validate import Validator
from llama_gateway.api.workers import SMALL, offload
from llama_gateway.errors import GatewayError
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.sse import EventBatch

_SECONDS = 1
_TEXT = ""  # This stands for the answer's text, where other keys are the names of tools.


def schema_check(request: Document) -> Observer | None:
    schemas: dict[str, Checked] = {}
    match request:
        case {"json_schema": Checked() as schema}:
            schemas[_TEXT] = schema
        case {"response_format": {"json_schema": {"schema": Checked() as schema}}}:
            schemas[_TEXT] = schema
    for tool in tools if type(tools := request.get("tools")) is list else ():
        match tool:
            case {"function": {"parameters": Checked() as schema, "name": str(name)}}:
                schemas[name] = schema
    if not schemas:
        return None
    choices: defaultdict[int, _Written] = defaultdict(_Written)
    return Observer(partial(_observe, schemas, choices), partial(_skim, choices))


@dataclass
class _Written:
    text: list[str] = field(default_factory=list)
    calls: dict[int, tuple[list[str], list[str]]] = field(default_factory=dict)

    def add(self, part: Document) -> None:
        """`part` is a choice of chat or of a completion, or llama.cpp's own answer or event."""
        message = part.get("delta") or part.get("message") or part
        self.text.append(message.get("content") or message.get("text") or "")
        for position, call in enumerate(message.get("tool_calls", ())):
            names, arguments = self.calls.setdefault(call.get("index", position), ([], []))
            names.append(call.get("function", {}).get("name") or "")
            arguments.append(call.get("function", {}).get("arguments") or "")

    def check(self, schemas: dict[str, Checked]) -> None:
        calls = [(max(names, key=len), pieces) for names, pieces in self.calls.values()]
        for name, pieces in calls or [(_TEXT, self.text)]:
            if name in schemas:
                _check("".join(pieces), schemas[name])


async def _observe(
    schemas: dict[str, Checked], choices: defaultdict[int, _Written], output: Output
) -> Output:
    """A stream's last event is held back until its answer has passed."""
    for choice in _note(choices, await records_of(output)):
        await offload(SMALL + 1, choice.check, schemas)
    return output


def _skim(choices: defaultdict[int, _Written], events: bytes) -> EventBatch:
    batch = EventBatch(events)  # It keeps its records, so a translation need not parse it again.
    _note(choices, batch.records)
    return batch


def _note(choices: defaultdict[int, _Written], records: list[Document]) -> list[_Written]:
    """Add the records to their choices, and return the choices that they complete."""
    complete = []
    for record in records:
        for part in record.get("choices", [record]):
            choice = choices[part.get("index", 0)]
            choice.add(part)
            # An answer that was cut says so itself.
            if (
                part.get("finish_reason") in ("stop", "tool_calls")
                or part.get("stop_type") == "eos"
            ):
                complete.append(choice)
    return complete


def _check(text: str, schema: Checked) -> None:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return  # A stop string cut it, or it continues the caller's own beginning.
    try:
        fault = Validator(schema.original, _SECONDS).fault(value, schema.original)
    except (TimeoutError, *MALFORMED) as error:
        raise refusal(schema.place, error) from None
    if fault:
        message = (
            f"The model's answer breaks '{fault[0]}' at {fault[1][:200]}, which the engine cannot "
            f"enforce as it writes. State that rule in the prompt too, or take it out of "
            f"'{schema.place}'."
        )
        public = message.replace(f" at {fault[1][:200]},", ",")
        raise GatewayError(400, "schema_not_met", message, param=schema.place, public=public)
