"""What a request will take of a backend, judged from its body before it runs."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from llama_gateway.errors import GatewayError
from llama_gateway.limits import MIB
from llama_gateway.scheduling.prefix import prefix_of
from llama_gateway.scheduling.types import CHARS_PER_TOKEN, MEDIA_TOKENS, Demand
from llama_gateway.serving.dialect import Dialect, Document

# These are in the order in which chat templates lay them out.
_PROMPT_FIELDS = (
    "tools",
    "system",
    "instructions",
    "messages",
    "input_extra",
    "input_prefix",
    "input_suffix",
    "prompt",
    "input",
    "content",
    "query",
    "documents",
    "texts",
)
_INPUT_FIELDS = ("input", "content", "documents", "texts")  # Each input takes a slot.
_LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")
_MEDIA_PARTS = ("image_url", "image", "input_image", "input_audio", "input_video", "video_url")
_LONGEST_TOKEN = 32  # No real text has this many characters for each token, on average.
_MOST_VALUES = 20_000  # Only this many values of a body are read, to keep the event loop free.
_MOST_CHARS = 4_000_000  # This is about a million tokens.


def demand_of(dialect: Dialect, document: Document | None, context: int = 0) -> Demand:
    """Raises if the prompt is far too long for `context`."""
    if document is None:  # A form holds a recording.
        return Demand(prompt=MEDIA_TOKENS, limit=None, media=1)
    pieces, chars, media, token_ids = [], 0, 0, 0
    for piece in islice(_pieces(filter(None, map(document.get, _PROMPT_FIELDS))), _MOST_VALUES):
        if isinstance(piece, str):
            pieces.append(piece[: max(0, _MOST_CHARS - chars)])
            chars += len(piece)
        elif piece is _MEDIA:
            media += 1
        elif isinstance(piece, int):
            token_ids += 1
    text = "\n".join(pieces)
    prompt = token_ids + len(text) // CHARS_PER_TOKEN + media * MEDIA_TOKENS
    if not dialect.generates:
        inputs = next(filter(None, map(document.get, _INPUT_FIELDS)), None)
        return Demand(slots=_prompts(inputs), prompt=prompt, media=media, text=text)
    choices = _positive(document, "n_cmpl", "n") or 1
    slots = _prompts(document.get("prompt")) * choices
    check_length("The prompt", chars // slots, context)
    # Equal text around different images, or under different adapters, shares no cache.
    cacheable = not media and document.get("cache_prompt") is not False
    adapter = "" if (lora := document.get("lora")) is None else repr(lora)
    named = document.get("id_slot")
    return Demand(
        slots=slots,
        choices=choices,
        prompt=prompt,
        limit=_positive(document, *_LIMIT_FIELDS),
        exhaustive=document.get("ignore_eos") is True,
        media=media,
        text=text,
        adapter=adapter,
        cacheable=cacheable,
        prefix=prefix_of(text, adapter) if cacheable else (),
        placeable=dialect.extensible and slots == 1,
        own_slot=int(named) if isinstance(named, int | float) and named >= 0 else None,
    )


def check_length(what: str, chars: int, context: int) -> None:
    """Refuse text that no tokenizer could fit: tokenizing takes many times its size in memory.

    Anything shorter is left to the engine, whose refusal gives the exact count.
    """
    if context and chars > MIB + _LONGEST_TOKEN * context:
        message = f"{what} has {chars:,} characters, far over the context of {context:,} tokens."
        raise GatewayError(400, "input_too_long", f"{message} Shorten or split it.")


_MEDIA = object()


def _pieces(values: Iterable[Any]) -> Iterator[object]:
    """Every value under `values`, in order, with a marker in place of each image or clip."""
    stack = [iter(values)]
    while stack:
        for value in stack[-1]:
            if isinstance(value, dict):
                if value.get("type") in _MEDIA_PARTS or "multimodal_data" in value:
                    yield _MEDIA
                    value = [value.get("prompt_string")]
                else:
                    value = value.values()
            elif not isinstance(value, list):
                yield value
                continue
            yield None  # Empty containers must count towards _MOST_VALUES too.
            stack.append(iter(value))
            break
        else:
            stack.pop()


def _prompts(prompt: object) -> int:
    """A list is several prompts, unless token ids in it make it one."""
    if isinstance(prompt, list) and prompt and not any(isinstance(p, int) for p in prompt[:64]):
        return len(prompt)
    return 1


def _positive(document: Document, *names: str) -> int | None:
    for name in names:
        if isinstance(value := document.get(name), int | float):
            return max(1, int(value)) if value >= 0 else None
    return None
