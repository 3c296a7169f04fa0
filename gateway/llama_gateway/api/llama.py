"""llama.cpp's own /completion and /infill."""

import re
from collections.abc import Mapping

import orjson

from llama_gateway.api import tokens
from llama_gateway.api.answers.assembly import AssembledChoice, BaseAssembly
from llama_gateway.api.answers.transcript import (
    JSON_TEXT,
    BaseTranscript,
    extend_prompt,
    prompt_tokens,
)
from llama_gateway.api.fields import generation
from llama_gateway.api.fields.rules import Table
from llama_gateway.api.job import Job
from llama_gateway.api.openai.completions import PROMPT_FIELDS
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.upstream import Upstream
from llama_gateway.wire.usage import count

_TABLE = Table(PROMPT_FIELDS | generation.FIELDS)


def _check(document: Document, job: Job) -> bool:
    return generation.check(_TABLE, document, job.features)


async def _render(engine: Upstream, document: Document, text: str) -> str | None:
    is_infill = "input_prefix" in document  # The engine then adds tokens of its own.
    return None if is_infill else text


class _NativeAssembly(BaseAssembly):
    def note(self, event: Document) -> None:
        choice = self.choices[event["index"]]
        choice.text.append(event["content"])
        if event["stop"]:
            choice.closing = event
            choice.finish_reason = "length" if event["stop_type"] == "limit" else "stop"
        elif event["content"]:
            choice.last_output = event["tokens_predicted"]

    def answer(self) -> bytes:
        answers = [self._answer(choice) for _, choice in self.in_order()]
        return orjson.dumps(answers if len(answers) > 1 else answers[0])

    def _answer(self, choice: AssembledChoice) -> Document:
        asked = {"stream": False, "timings_per_token": bool(self.request.get("timings_per_token"))}
        settings = choice.closing["generation_settings"] | asked
        return choice.closing | {"content": "".join(choice.text), "generation_settings": settings}


class _NativeTranscript(BaseTranscript):
    end_marker = b""
    text_events: Mapping[str, re.Pattern[bytes]] = {
        "content": re.compile(
            rb'data: {"index":0,"content":"%b","tokens":\[\d*\],"stop":false' % JSON_TEXT
        )
    }
    _before_seam = ""

    def note(self, event: Document) -> bool:
        self.text.append(event["content"])
        return bool(event["content"])

    def event_of(self, member: str, text: str) -> Document:
        return {member: text}

    def is_closing(self, event: Document) -> bool:
        return bool(event["stop"])

    def extended(self) -> Document | None:
        self._before_seam = "".join(self.text)
        return extend_prompt(self.request, self._before_seam)

    def mend(self, event: Document, *, at_limit: bool) -> None:
        if timings := event.get("timings"):
            event["tokens_predicted"] = timings["predicted_n"]
            event["tokens_evaluated"] = prompt_tokens(timings)
        if event["stop"]:
            event["prompt"] = event["prompt"].removesuffix(self._before_seam)
            event["has_new_line"] |= "\n" in self._before_seam
            limit = self.limit or -1
            settings = event["generation_settings"]
            settings.update(n_predict=limit, max_tokens=limit)
            if "generation_prompt" in settings:
                settings["generation_prompt"] = self.request.get("generation_prompt", "")
            if at_limit:
                event["stop_type"] = "limit"

    def follow(self, event: Document, *, keep_timings: bool) -> list[Document]:
        if settings := event.get("generation_settings"):
            settings["timings_per_token"] = bool(self.request.get("timings_per_token"))
        return super().follow(event, keep_timings=keep_timings)


def _transcribe(request: Document) -> BaseTranscript | None:
    return None if request.get("response_fields") else _NativeTranscript(request)


SPEC = ApiSpec(
    generates=True,
    extensible=True,
    missing=needs_generator,
    check=_check,
    prepare=tokens.prepare,
    render=_render,
    assemble=_NativeAssembly.start,
    transcribe=_transcribe,
    # `response_fields` may leave "stop" out of a last event, but never out of another.
    choice_end=re.compile(rb'^data: ?{(?!.*"stop": ?false)', re.MULTILINE),
    choice_of=lambda record: count(record, "index"),
)
