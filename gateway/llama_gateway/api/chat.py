"""OpenAI's chat completions."""

import logging

import orjson

from llama_gateway.api import fields, tools
from llama_gateway.api.assembly import Assembly, Choice
from llama_gateway.api.job import Target
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.upstream import Upstream

log = logging.getLogger(__name__)

_UNREAD_FIELDS = ("functions", "audio", "web_search_options", "image", "images")


def _check(document: Document, target: Target) -> bool:
    changed = fields.check_messages(document)
    fields.check_containers(document)
    for name in filter(document.get, _UNREAD_FIELDS):
        log.warning("A chat request has '%s', which llama-server does not read.", name)
    changed |= fields.coerce(document, "logprobs", bool)
    return changed | tools.apply_choice(document, target.features.template_caps)


async def _render(engine: Upstream, document: Document, text: str) -> str | None:
    rendered = await engine.ask_json("/apply-template", document)
    return rendered["prompt"] if rendered else None


class _Assembly(Assembly):
    def add(self, event: Document) -> None:
        for part in event["choices"]:
            choice = self.latest = self.choices[part["index"]]
            _add_delta(choice, part["delta"])
            if part["finish_reason"]:
                choice.finish_reason = part["finish_reason"]
            elif part["delta"] and "role" not in part["delta"]:
                choice.saw_output(event)
        if "usage" in event:  # It follows the choice's last event, and names no choice itself.
            self.latest.closing = event

    def answer(self) -> bytes:
        choices = self.in_order()
        entries = [
            {"finish_reason": choice.finish_reason, "index": index, "message": _message(choice)}
            for index, choice in choices
        ]
        return orjson.dumps(
            choices[0][1].closing | {"choices": entries, "object": "chat.completion"}
        )


def _add_delta(choice: Choice, delta: Document) -> None:
    choice.text.append(delta.get("content") or "")
    choice.reasoning.append(delta.get("reasoning_content") or "")
    for part in delta.get("tool_calls", ()):
        blank = {"type": "function", "function": {"name": "", "arguments": ""}}
        call: Document = choice.calls.setdefault(part["index"], blank)
        function = part.get("function", {})
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments", "")
        if part.get("id"):
            call["id"] = part["id"]


def _message(choice: Choice) -> Document:
    message: Document = {"role": "assistant", "content": "".join(choice.text)}
    if reasoning := "".join(choice.reasoning):
        message["reasoning_content"] = reasoning
    if choice.calls:
        message["tool_calls"] = [choice.calls[index] for index in sorted(choice.calls)]
    return message


SPEC = ApiSpec(
    generates=True,
    extensible=True,
    missing=needs_generator,
    check=_check,
    render=_render,
    assemble=_Assembly.start,
)
