"""llama.cpp's own /completion and /infill."""

import orjson

from llama_gateway.api.assembly import Assembly, Choice
from llama_gateway.api.spec import ApiSpec, needs_generator
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.upstream import Upstream
from llama_gateway.serving.usage import count


async def _render(engine: Upstream, document: Document, text: str) -> str | None:
    is_infill = "input_prefix" in document  # The engine then adds tokens of its own.
    return None if is_infill else text


class _Assembly(Assembly):
    def add(self, event: Document) -> None:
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

    def _answer(self, choice: Choice) -> Document:
        asked = {name: bool(self.request.get(name)) for name in ("stream", "timings_per_token")}
        settings = choice.closing["generation_settings"] | asked
        return choice.closing | {"content": "".join(choice.text), "generation_settings": settings}


SPEC = ApiSpec(
    generates=True,
    extensible=True,
    missing=needs_generator,
    render=_render,
    assemble=_Assembly.start,
    choice_of=lambda record: count(record, "index"),
)
