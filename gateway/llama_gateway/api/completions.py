"""OpenAI's text completions."""

import orjson

from llama_gateway.api import fields, openai
from llama_gateway.api.assembly import Assembly
from llama_gateway.api.job import Target
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.api.transcript import Transcript, extend_prompt
from llama_gateway.errors import invalid
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.upstream import Upstream


def _check(document: Document, target: Target) -> bool:
    if document.get("prompt") is None:
        raise invalid("prompt", "'prompt' is required. Give the text to continue.")
    for name, neutral in (("echo", False), ("suffix", ""), ("best_of", 1)):
        if document.get(name) not in (None, neutral):
            raise invalid(name, f"llama-server cannot honour '{name}'. Leave it out.")
    fields.check_containers(document)
    return type(document.get("logprobs")) is str and fields.coerce(document, "logprobs", int)


async def _render(engine: Upstream, document: Document, text: str) -> str:
    return text


class _Assembly(Assembly):
    def add(self, event: Document) -> None:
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
        return orjson.dumps(choices[0][1].closing | {"choices": entries})


class _Transcript(Transcript):
    def note(self, event: Document) -> bool:
        text = "".join(choice["text"] for choice in event["choices"])
        self.text.append(text)
        return bool(text)

    def is_closing(self, event: Document) -> bool:
        return openai.is_closing(event)

    def extended(self) -> Document | None:
        return extend_prompt(self.request, "".join(self.text))


SPEC = ApiSpec(
    generates=True,
    extensible=True,
    missing=needs_generator,
    check=_check,
    render=_render,
    assemble=_Assembly.start,
    transcribe=_Transcript,
)
