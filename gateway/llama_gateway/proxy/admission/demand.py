"""What a request will take of a backend, judged from its body before it runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from llama_gateway.errors import GatewayError
from llama_gateway.limits import MIB
from llama_gateway.proxy.admission.prefix import CHARS_PER_TOKEN, Prefix, prefix_of
from llama_gateway.proxy.routes import EXTENSIBLE, GENERATIVE, Api

MEDIA_TOKENS = 1024  # a guess for one image or clip: only the projector knows

# In the order in which templates lay them out.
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
_LIMIT_FIELDS = ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")
_MEDIA_PARTS = ("image_url", "image", "input_image", "input_audio", "input_video", "video_url")
_LONGEST_TOKEN = 32  # characters, as an average that no real text reaches
_MOST_VALUES = 20_000  # looked at in one body, to keep the event loop free
_MOST_CHARS = 4_000_000  # about a million tokens


@dataclass(slots=True)
class Demand:
    slots: int = 1
    choices: int = 1  # for each prompt
    prompt: int = 0  # tokens, over all prompts; an estimate until counted
    limit: int | None = 0  # the most tokens that each slot may generate; None is unlimited
    exhaustive: bool = False  # it will generate all of `limit`
    media: int = 0
    chars: int = 0
    text: str = ""
    prefix: Prefix = ()
    placeable: bool = False  # it can be given an id_slot, and has none


def demand_of(api: Api, document: dict[str, Any] | None) -> Demand:
    if document is None:
        return Demand(prompt=MEDIA_TOKENS, limit=None, media=1)
    demand = Demand()
    pieces = []
    for piece in islice(_pieces(filter(None, map(document.get, _PROMPT_FIELDS))), _MOST_VALUES):
        if isinstance(piece, str):
            pieces.append(piece[: max(0, _MOST_CHARS - demand.chars)])
            demand.chars += len(piece)
        elif piece is _MEDIA:
            demand.media += 1
        elif isinstance(piece, int):  # a token id
            demand.prompt += 1
    demand.text = "\n".join(pieces)
    demand.prompt += len(demand.text) // CHARS_PER_TOKEN + demand.media * MEDIA_TOKENS
    if api in GENERATIVE:
        demand.choices = _positive(document, "n_cmpl", "n") or 1
        demand.slots = _prompts(document.get("prompt")) * demand.choices
        demand.limit = _positive(document, *_LIMIT_FIELDS)
        demand.exhaustive = document.get("ignore_eos") is True
        demand.placeable = api in EXTENSIBLE and demand.slots == 1 and "id_slot" not in document
        # Equal text around different images, or under different adapters, shares no cache.
        if not demand.media and document.get("cache_prompt") is not False:
            demand.prefix = prefix_of(demand.text, repr(document.get("lora")))
    return demand


def fit(demand: Demand, slots: int, context: int, *, counted: bool) -> Demand:
    """No more than the engine can hold. What it will refuse at once must keep nobody waiting."""
    if not context:
        return demand
    room = context * demand.slots // demand.choices
    if demand.choices > slots or demand.prompt > room * (1 if counted else 2):
        return Demand(limit=1, placeable=demand.placeable)
    demand.prompt = min(demand.prompt, room)
    demand.limit = demand.limit and min(demand.limit, context)
    return demand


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
            yield None  # so that empty containers count towards the caller's limit too
            stack.append(iter(value))
            break
        else:
            stack.pop()


def _prompts(prompt: object) -> int:
    """A list is several prompts, unless token ids in it make it one."""
    if isinstance(prompt, list) and prompt and not any(isinstance(p, int) for p in prompt[:64]):
        return len(prompt)
    return 1


def _positive(document: dict[str, Any], *names: str) -> int | None:
    for name in names:
        if isinstance(value := document.get(name), int | float):
            return max(1, int(value)) if value >= 0 else None
    return None
