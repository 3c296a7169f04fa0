"""Reranking, in the shapes that Cohere's, Jina's and TEI's clients send."""

from llama_gateway.api import inputs
from llama_gateway.api.job import Job, Target
from llama_gateway.api.spec import ADD_BACKEND, ApiSpec
from llama_gateway.errors import invalid
from llama_gateway.serving.dialect import Document
from llama_gateway.serving.types import Features, Reply

_INPUTS = ("documents", "texts")


def _missing(features: Features) -> str | None:
    return None if features.reranks else f"Serve a reranking model, or {ADD_BACKEND}"


def _check(document: Document, target: Target) -> bool:
    """Cohere's and Jina's clients may wrap each document as {"text": ...}."""
    documents, changed = document.get("documents"), False
    for index, each in enumerate(documents if type(documents) is list else ()):
        if type(each) is dict and type(each.get("text")) is str:
            document["documents"][index], changed = each["text"], True
        elif type(each) is not str:
            raise invalid(f"documents[{index}]", f"documents[{index}] must be a text.")
    inputs.check_lengths(document, ("query", *_INPUTS), target.features.context)
    return changed


async def _finish(job: Job, target: Target, document: Document, reply: Reply) -> Reply:
    await inputs.check_answer(job, target, document, _INPUTS, reply)
    return reply


SPEC = ApiSpec(missing=_missing, check=_check, finish=_finish)
