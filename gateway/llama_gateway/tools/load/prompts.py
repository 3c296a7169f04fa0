"""Seeded prompts. Each word is one token in common vocabularies, so equal lengths cost the same."""

from random import Random
from typing import Any

Body = dict[str, Any]

_VOCABULARY = """
    air animal answer apple bank bird boat body book box bread bridge car chair child city cloud
    coast corn country day desk dog door earth egg engine eye face farm field fire fish floor
    flower food forest friend game garden glass gold grass hand heart hill horse house ice iron
    island king lake land leaf letter light line machine map market milk money moon morning
    mountain music name night ocean oil paper park picture plant rain river road rock room salt
    sand school sea ship sky snow song star stone story street summer sun table town train tree
    valley village wall water wheel wind window winter wood world year
"""
_WORDS = _VOCABULARY.split()


def words(rng: Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


def user(text: str) -> Body:
    return {"role": "user", "content": text}


def chat(messages: list[Body], tokens: int, *, stream: bool = False) -> Body:
    """A request for exactly `tokens` tokens, so that every server does the same work."""
    body = {"messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return body | {"stream": True} if stream else body


def question(rng: Random, length: int, tokens: int, *, stream: bool = False) -> Body:
    return chat([user(words(rng, length))], tokens, stream=stream)
