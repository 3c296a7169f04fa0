"""OpenAI's text completions."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from llama_gateway.api import fields, tokens
from llama_gateway.api.answers import openai_events
from llama_gateway.api.answers.assembly import BaseAssembly
from llama_gateway.api.answers.transcript import JSON_TEXT, BaseTranscript, extend_prompt
from llama_gateway.api.fields import generation, rules
from llama_gateway.api.fields.rules import Edit, Rule, Table, each, harmless, refused, refused_if
from llama_gateway.api.job import Job
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.errors import invalid
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.upstream import Upstream


def _check(document: Document, job: Job) -> bool:
    if document.get("prompt") is None:
        raise invalid("prompt", "'prompt' is required. Give the text to continue.")
    return generation.check(_TABLE, document, job.features)


def _logprobs(edit: Edit, value: Any, name: str) -> None:
    """Asked for no alternative, the engine would give no probability at all."""
    if value is False:
        edit.drop(name)
    else:
        edit.changed |= value is True
        edit.put(name, 1 if value is True else max(1, fields.convert(name, value, int)))


def _cannot(remedy: str) -> Rule[Edit]:
    def apply(edit: Edit, value: Any, name: str) -> None:
        if value:
            raise invalid(name, f"llama-server cannot honour '{name}'. {remedy}")

    return Rule(f"400. {remedy}", apply)


_NO_TEMPLATE = refused("A prompt gets no chat template. Send 'messages' to chat instead.")

# llama.cpp's own /completion and /infill have these too.
PROMPT_FIELDS: dict[str, Rule[Edit]] = {
    "prompt": rules.HONOURED,
    "logprobs": Rule(
        "Honoured, and /v1/completions has OpenAI's lists. With 0, one alternative is given.",
        _logprobs,
    ),
    "truncate_prompt_tokens": Rule("Only that many of the prompt's last tokens are kept."),
    "truncation_side": Rule("`right` keeps the first tokens instead."),
    "add_special_tokens": Rule("`false` leaves out the start token that the model adds."),
    **each("functions system system_prompt", _NO_TEMPLATE),
    "tools": refused_if(
        lambda request: request.get("tool_choice") != "none",
        "unless `tool_choice` is `none`",
        _NO_TEMPLATE,
    ),
    **each("chat_template chat_template_kwargs", harmless("A prompt gets no chat template.")),
    "image_data": refused("Send images in chat, or in the prompt's 'multimodal_data'."),
}
FIELDS = PROMPT_FIELDS | {
    "echo": _cannot("Put the prompt before the answer yourself."),
    "return_full_text": refused("Put the prompt before the answer yourself."),
    "suffix": _cannot("/infill takes one, as 'input_suffix'."),
}
_TABLE = Table(FIELDS | generation.FIELDS)


async def _render(engine: Upstream, document: Document, text: str) -> str:
    return text


class _CompletionAssembly(BaseAssembly):
    def note(self, event: Document) -> None:
        for part in event["choices"]:
            choice = self.latest = self.choices[part["index"]]
            choice.text.append(part["text"])
            if part["finish_reason"]:
                choice.finish_reason = part["finish_reason"]
            elif part["text"]:
                choice.saw_output(event)
        if "usage" in event:
            self.latest.closing = event

    def answer(self) -> bytes:
        choices = self.in_order()
        entries = [
            {"text": "".join(each.text), "index": index, "logprobs": None}
            | {"finish_reason": each.finish_reason}
            for index, each in choices
        ]
        return orjson.dumps(self.closing() | {"choices": entries})


class _CompletionTranscript(BaseTranscript):
    text_events: Mapping[str, re.Pattern[bytes]] = {
        "text": re.compile(
            rb'data: {"choices":\[{"text":"%b","index":0,"logprobs":null,"finish_reason":null}'
            % JSON_TEXT
        )
    }

    def note(self, event: Document) -> bool:
        text = "".join(choice["text"] for choice in event["choices"])
        self.text.append(text)
        return bool(text)

    def event_of(self, member: str, text: str) -> Document:
        return {"choices": [{member: text}]}

    def is_closing(self, event: Document) -> bool:
        return openai_events.is_closing(event)

    def extended(self) -> Document | None:
        return extend_prompt(self.request, "".join(self.text))


SPEC = ApiSpec(
    generates=True,
    extensible=True,
    missing=needs_generator,
    check=_check,
    prepare=tokens.prepare,
    render=_render,
    assemble=_CompletionAssembly.start,
    transcribe=_CompletionTranscript,
)
