"""Embeddings. The engine ignores `dimensions`, so the gateway shortens the vectors."""

import base64
import math
import struct
from dataclasses import replace

import orjson

from llama_gateway.api import fields, inputs, pieces
from llama_gateway.api.job import Job, Target
from llama_gateway.api.spec import ADD_BACKEND, ApiSpec
from llama_gateway.api.workers import offload
from llama_gateway.errors import invalid
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.types import Features, Reply

_INPUTS = ("input", "content")


def _missing(features: Features) -> str | None:
    if features.embeds or features.reranks:
        return None
    return f"Serve an embedding model, set SM_LLAMA_CPP_EMBEDDINGS=true, or {ADD_BACKEND}"


def _check(document: Document, target: Target) -> bool:
    fields.check_input(document)
    if (dimensions := document.get("dimensions")) is not None:
        if dimensions < 1:
            raise invalid("dimensions", "'dimensions' must be 1 or more.")
        if target.route.path != "/v1/embeddings" or "input" not in document:
            message = "'dimensions' works only with 'input' on /v1/embeddings."
            raise invalid("dimensions", message)
    inputs.check_lengths(document, _INPUTS, target.features.context)
    return False


async def _answer(job: Job, target: Target, document: Document, body: bytes) -> Reply:
    reply = await pieces.ask(job, target, document, body, _INPUTS, "data")
    await inputs.check_answer(job, target, document, _INPUTS, reply)
    if reply.status == 200 and (dimensions := document.get("dimensions")):
        return replace(reply, body=await offload(len(reply.body), shorten, reply.body, dimensions))
    return reply


def shorten(body: bytes, dimensions: int) -> bytes:
    """Keep the first values of each vector, and scale them back to the length that it had."""
    answer = orjson.loads(body)
    for item in answer["data"]:
        vector = item["embedding"]
        if isinstance(vector, str):
            packed = base64.b64decode(vector)
            values = _shorten(list(struct.unpack(f"<{len(packed) // 4}f", packed)), dimensions)
            item["embedding"] = base64.b64encode(struct.pack(f"<{dimensions}f", *values)).decode()
        else:
            item["embedding"] = _shorten(vector, dimensions)
    return orjson.dumps(answer)


def _shorten(vector: list[float], dimensions: int) -> list[float]:
    if dimensions > len(vector):
        message = (
            f"'dimensions' is {dimensions}, but this model gives {len(vector)}. Ask for fewer."
        )
        raise invalid("dimensions", message)
    kept = vector[:dimensions]
    scale = math.hypot(*vector) / (math.hypot(*kept) or 1)
    return [value * scale for value in kept]


SPEC = ApiSpec(missing=_missing, check=_check, answer=_answer)
