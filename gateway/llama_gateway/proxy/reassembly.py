"""Ask the engine for a stream, and build from it the answer that it would have sent whole.

The engine notices a departed caller reliably only while it writes, so an abandoned request
that is not streamed keeps its slot for as long as others are running.
"""

from dataclasses import dataclass, field
from typing import Any

import orjson

from llama_gateway.proxy.routes import EXTENSIBLE, Api
from llama_gateway.proxy.types import Call
from llama_gateway.proxy.usage import Usage

Json = dict[str, Any]

# Each of these makes a stream hold something other than the whole answer does.
_UNEQUAL = ("logprobs", "top_logprobs", "n_probs", "verbose", "response_fields", "return_tokens")
STREAMING: Json = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "timings_per_token": True,  # numbers each event, which is how a withheld ending shows
    "return_progress": False,
}


def can_reassemble(call: Call) -> bool:
    document = call.document
    return (
        call.route.queued
        and call.route.api in EXTENSIBLE
        and document is not None
        and document.get("stream") in (None, False)
        and not any(map(document.get, _UNEQUAL))
    )


@dataclass(slots=True)
class _Choice:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, Json] = field(default_factory=dict)
    finish_reason: str | None = None
    heard: int = 0  # the number of the last token that gave any output
    closing: Json = field(default_factory=dict)  # the event that holds the final counts

    def add_delta(self, delta: Json) -> None:
        self.text.append(delta.get("content") or "")
        self.reasoning.append(delta.get("reasoning_content") or "")
        for part in delta.get("tool_calls", ()):
            blank = {"type": "function", "function": {"name": "", "arguments": ""}}
            call: Json = self.calls.setdefault(part["index"], blank)
            function = part.get("function", {})
            call["function"]["name"] = function.get("name") or call["function"]["name"]
            call["function"]["arguments"] += function.get("arguments", "")
            if part.get("id"):
                call["id"] = part["id"]

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self.text)}
        if reasoning := "".join(self.reasoning):
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = [self.calls[index] for index in sorted(self.calls)]
        return message


class Assembly:
    def __init__(self, api: Api, request: Json) -> None:
        self._api = api
        self._request = request
        self._choices: dict[int, _Choice] = {}
        self._latest = _Choice()

    def add(self, event: Json) -> None:
        if self._api is Api.NATIVE:
            self._add_native(event)
            return
        for part in event["choices"]:
            choice = self._latest = self._choice(part["index"])
            if self._api is Api.CHAT:
                choice.add_delta(part["delta"])
            else:
                choice.text.append(part["text"])
            if part["finish_reason"]:
                choice.finish_reason = part["finish_reason"]
            elif part.get("text") or _says_something(part.get("delta")):
                timings = event.get("timings")
                choice.heard = timings["predicted_n"] if timings else choice.heard + 1
        if "usage" in event:  # in chat, an event of its own after the choice's last
            self._latest.closing = event

    def is_exact(self) -> bool:
        """False when the token limit fell inside a character or a possible stop string.

        The engine holds such text back from a stream and never sends it.
        """
        return bool(self._choices) and all(
            choice.closing
            and (
                choice.finish_reason != "length"
                or choice.heard >= choice.closing["timings"]["predicted_n"]
            )
            for choice in self._choices.values()
        )

    def usages(self) -> list[Usage]:
        usages = [Usage(generated=choice.heard) for choice in self._choices.values()]
        for usage, choice in zip(usages, self._choices.values(), strict=True):
            usage.read(choice.closing)
        return usages

    def answer(self) -> bytes:
        choices = sorted(self._choices.items())
        if self._api is Api.NATIVE:
            answers = [self._native_answer(choice) for _, choice in choices]
            return orjson.dumps(answers if len(answers) > 1 else answers[0])
        answer = choices[0][1].closing | {"choices": [self._entry(*each) for each in choices]}
        if self._api is Api.CHAT:
            answer["object"] = "chat.completion"
        return orjson.dumps(answer)

    def _choice(self, index: int) -> _Choice:
        if index not in self._choices:
            self._choices[index] = _Choice()
        return self._choices[index]

    def _entry(self, index: int, choice: _Choice) -> Json:
        reason = choice.finish_reason
        if self._api is Api.CHAT:
            return {"finish_reason": reason, "index": index, "message": choice.message()}
        text = "".join(choice.text)
        return {"text": text, "index": index, "logprobs": None, "finish_reason": reason}

    def _add_native(self, event: Json) -> None:
        choice = self._choice(event["index"])
        choice.text.append(event["content"])
        if event["stop"]:
            choice.closing = event
            choice.finish_reason = "length" if event["stop_type"] == "limit" else "stop"
        elif event["content"]:
            choice.heard = event["tokens_predicted"]

    def _native_answer(self, choice: _Choice) -> Json:
        asked = {name: bool(self._request.get(name)) for name in ("stream", "timings_per_token")}
        settings = choice.closing["generation_settings"] | asked
        return choice.closing | {"content": "".join(choice.text), "generation_settings": settings}


def _says_something(delta: Json | None) -> bool:
    return bool(delta) and "role" not in (delta or ())
