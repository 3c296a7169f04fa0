"""OpenAI's chat completions."""

import logging

import orjson

from llama_gateway.api import fields, openai, tools
from llama_gateway.api.assembly import Assembly, Choice
from llama_gateway.api.job import Target
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.api.transcript import Transcript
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


class _Transcript(Transcript):
    def __init__(self, request: Document) -> None:
        super().__init__(request)
        self._reasoning: list[str] = []
        self._calls_a_tool = False

    def note(self, event: Document) -> bool:
        delta = _delta(event)
        if content := delta.get("content"):
            self.text.append(content)
        if reasoning := delta.get("reasoning_content"):
            self._reasoning.append(reasoning)
        self._calls_a_tool |= "tool_calls" in delta
        return bool(content or reasoning or "tool_calls" in delta)

    def is_opening(self, event: Document) -> bool:
        return "role" in _delta(event)

    def is_closing(self, event: Document) -> bool:
        return openai.is_closing(event)

    def extended(self) -> Document | None:
        *history, last = self.request["messages"]
        if last["role"] != "assistant":  # Otherwise the caller began the answer itself.
            history, last = [*history, last], {"role": "assistant"}
            if self.request.get("add_generation_prompt") is False:
                return None
        match begun := last.get("content") or "":
            case [{"type": "text", "text": str(text)}]:
                begun = text
        if self._calls_a_tool or not isinstance(begun, str):
            return None
        message = last | {"content": self._joined(begun, self.text)}
        if reasoning := self._joined(last.get("reasoning_content") or "", self._reasoning):
            message["reasoning_content"] = reasoning
        return {
            "messages": [*history, message],
            "continue_final_message": "content" if message["content"] else "reasoning_content",
            "add_generation_prompt": False,
            "echo": False,
        }

    def _joined(self, begun: str, pieces: list[str]) -> str:
        """Newer engines repeat a begun answer, unless they were told to continue it."""
        text = "".join(pieces)
        may_repeat = self.request.get("echo") or not self.request.get("continue_final_message")
        return text if may_repeat and pieces and pieces[0].startswith(begun) else begun + text


def _delta(event: Document) -> Document:
    choices = event.get("choices")
    delta: Document = choices[0]["delta"] if choices else {}
    return delta


SPEC = ApiSpec(
    generates=True,
    extensible=True,
    missing=needs_generator,
    check=_check,
    render=_render,
    assemble=_Assembly.start,
    transcribe=_Transcript,
)
