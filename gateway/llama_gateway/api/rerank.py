"""Reranking, in the shapes that Cohere's, Jina's and TEI's clients send."""

from functools import partial

from llama_gateway.api import inputs, pieces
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


def _best(top_n: object, results: list[Document]) -> list[Document]:
    results.sort(key=lambda each: -(each.get("relevance_score") or each.get("score") or 0))
    return results[: int(top_n)] if isinstance(top_n, int | float) else results


async def _answer(job: Job, target: Target, document: Document, body: bytes) -> Reply:
    best = partial(_best, document.get("top_n"))
    reply = await pieces.ask(job, target, document, body, _INPUTS, "results", best)
    await inputs.check_answer(job, target, document, _INPUTS, reply)
    return reply


SPEC = ApiSpec(missing=_missing, check=_check, answer=_answer)
