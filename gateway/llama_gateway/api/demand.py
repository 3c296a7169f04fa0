"""What a request will take of a backend, judged from its body before it runs."""

import binascii
import hashlib
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from llama_gateway.errors import GatewayError, invalid
from llama_gateway.limits import MIB
from llama_gateway.scheduling.prefix import prefix_of
from llama_gateway.scheduling.types import CHARS_PER_TOKEN, MEDIA_TOKENS, Demand
from llama_gateway.wire.adapters import DEFAULT, AdapterSelection
from llama_gateway.wire.dialect import LIMIT_FIELDS, Dialect, Document
from llama_gateway.wire.projector import ImageTokens
from llama_gateway.wire.types import Features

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
_MEDIA_PARTS = ("image_url", "image", "input_image", "input_audio", "input_video", "video_url")
_LONGEST_TOKEN = 32  # No real text has this many characters for each token, on average.
_MOST_VALUES = 20_000  # Only this many values of a body are read, to keep the event loop free.
_HEADER_CHARS = 128 * 1024  # This much base64 reaches past a photograph's Exif thumbnail.
_MOST_CHARS = 4_000_000  # This is about a million tokens.


def demand_of(
    dialect: Dialect,
    document: Document | None,
    features: Features,
    adapters: AdapterSelection = DEFAULT,
    scope: str = "",
) -> Demand:
    """Raises if the prompt is far too long for the context."""
    if document is None:  # A form holds a recording.
        return Demand(prompt=MEDIA_TOKENS, limit=None, media=1, scope=scope)
    pieces, chars, media, media_tokens, token_ids = [], 0, 0, 0, 0
    for piece in islice(_pieces(filter(None, map(document.get, _PROMPT_FIELDS))), _MOST_VALUES):
        if isinstance(piece, str):
            pieces.append(piece[: max(0, _MOST_CHARS - chars)])
            chars += len(piece)
        elif isinstance(piece, dict):
            media += 1
            media_tokens += _media_tokens(piece, features.image_tokens)
        elif isinstance(piece, int):
            token_ids += 1
    text = "\n".join(pieces)
    match document:
        case {"messages": [{"role": "user"}, *_]} if not document.get("tools"):
            text = features.chat_preamble + text
    prompt = token_ids + len(text) // CHARS_PER_TOKEN + media_tokens
    if not dialect.generates:
        inputs = next(filter(None, map(document.get, _INPUT_FIELDS)), None)
        slots = _prompts(inputs)
        return Demand(
            slots=slots,
            prompt=prompt,
            media=media,
            media_tokens=media_tokens,
            text=text,
            scope=scope,
        )
    choices = _positive(document, "n_cmpl", "n") or 1
    slots = _prompts(document.get("prompt")) * choices
    check_length("The prompt", chars // slots, features.context)
    # Equal text around different images, or under different adapters, shares no cache.
    cacheable = not media and document.get("cache_prompt") is not False
    adapter, named = adapters.key, document.get("id_slot")
    return Demand(
        slots=slots,
        choices=choices,
        prompt=prompt,
        limit=_positive(document, *LIMIT_FIELDS),
        exhaustive=document.get("ignore_eos") is True,
        media=media,
        media_tokens=media_tokens,
        text=text,
        adapter=adapter,
        adapter_name=adapters.name,
        scope=scope,
        cacheable=cacheable,
        prefix=prefix_of(text, (scope, adapter)) if cacheable else (),
        placeable=dialect.extensible and slots == 1,
        own_slot=int(named) if isinstance(named, int | float) and named >= 0 else None,
    )


def scope_of(key: str, salt: object) -> str:
    """Only requests with the same API key and `cache_salt` may share a cached prompt."""
    if salt is None or salt == "":
        return key
    if not isinstance(salt, str):
        raise invalid("cache_salt", "'cache_salt' must be a string.")
    return f"{key}:{hashlib.sha256(salt.encode(errors='surrogatepass')).hexdigest()}"


def check_length(what: str, chars: int, context: int) -> None:
    """Refuse text that no tokenizer could fit: tokenizing takes many times its size in memory.

    Anything shorter is left to the engine, whose refusal gives the exact count.
    """
    if context and chars > MIB + _LONGEST_TOKEN * context:
        message = f"{what} has {chars:,} characters, far over the context of {context:,} tokens."
        raise GatewayError(400, "input_too_long", f"{message} Shorten or split it.")


def _media_tokens(part: Document, images: ImageTokens | None) -> int:
    match part:
        case {"image_url": {"url": str(uri)}} if images:
            pixels = _pixels_in(uri)
            tokens = images.most if pixels is None else pixels // images.pixels_each
            return min(images.most, max(MEDIA_TOKENS, tokens))  # Small ones may be scaled up.
    return MEDIA_TOKENS


def _pixels_in(uri: str) -> int | None:
    """The area of an image that has been loaded, if the start of its file tells it."""
    from PIL import Image

    first = uri.find(",", 0, 100) + 1
    try:
        start = binascii.a2b_base64(uri[first : first + _HEADER_CHARS])
        with Image.open(io.BytesIO(start), formats=["PNG", "JPEG"]) as image:
            return image.width * image.height
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def _pieces(values: Iterable[Any]) -> Iterator[object]:
    """Every value under `values`, in order, with each image or clip as one part."""
    stack = [iter(values)]
    while stack:
        for value in stack[-1]:
            if isinstance(value, dict):
                if value.get("type") in _MEDIA_PARTS or "multimodal_data" in value:
                    yield value
                    value = [value.get("prompt_string")]
                elif value.get("type") == "text" and "text" in value:
                    value = [value["text"]]
                elif "role" in value:  # Clients write a message's members in different orders.
                    value = [value["role"], *(it for name, it in value.items() if name != "role")]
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
