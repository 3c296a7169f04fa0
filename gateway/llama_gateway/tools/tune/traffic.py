"""The requests that settings are compared on: the user's own, or a preset's."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

import orjson

from llama_gateway.tools.load.prompts import Body, user
from llama_gateway.tools.load.prose import Prose

_TASK = "Explain this in your own words."


@dataclass(frozen=True)
class Preset:
    callers: int
    shared_words: int  # in a system prompt that every request has
    own_words: int
    tokens: int
    stream: bool


PRESETS = {
    "chat": Preset(callers=8, shared_words=100, own_words=30, tokens=48, stream=True),
    "rag": Preset(callers=4, shared_words=20, own_words=500, tokens=32, stream=True),
    "batch": Preset(callers=16, shared_words=20, own_words=60, tokens=32, stream=False),
}


@dataclass(frozen=True)
class Traffic:
    bodies: Iterator[Body]  # without end
    warm_up: Body  # sent by every caller to each new engine, and not timed
    tokens: int | None  # a generous guess at the longest request with its answer, if it is bounded
    distinct: int = sys.maxsize  # how many requests come before they repeat

    def take(self, callers: int, waves: int) -> list[Body]:
        """Whole waves with no request twice, since a repeated one is answered from the cache."""
        waves = max(1, min(waves, self.distinct // callers))
        return list(itertools.islice(self.bodies, callers * waves))


def preset_traffic(preset: Preset, *, stream: bool) -> Traffic:
    """Answers are sampled, because greedy ones repeat themselves, which flatters speculation."""
    prose = Prose(Random())
    system = {"role": "system", "content": prose.passage(preset.shared_words)}
    options = {"max_tokens": preset.tokens, "ignore_eos": True, "stream": stream or preset.stream}
    bodies = (
        {"messages": [system, user(f"{prose.passage(preset.own_words)}\n\n{_TASK}")], "seed": seed}
        | options
        for seed in itertools.count()
    )
    return Traffic(bodies, _greeting([system]), _tokens(list(itertools.islice(bodies, 100))))


def own_traffic(bodies: Sequence[Body], *, stream: bool) -> Traffic:
    """The order is kept, since it decides what a cache can reuse."""
    added = {"stream": True} if stream else {}
    sent = [{"seed": 1} | body | added if _generates(body) else body for body in bodies]
    return Traffic(itertools.cycle(sent), _warm_up(bodies), _tokens(bodies), len(bodies))


def _tokens(bodies: Sequence[Body]) -> int | None:
    """English has over four bytes to a token. The engine rounds a context up to 256 tokens."""
    longest = 0
    for body in bodies:
        answer = body.get("max_tokens", body.get("max_completion_tokens"))
        if not isinstance(answer, int) or answer < 0:
            return None
        longest = max(longest, len(orjson.dumps(body)) // 3 + answer)
    return 256 * (longest // 256 + 1)


def _generates(body: Body) -> bool:
    return "messages" in body or "prompt" in body


def _warm_up(bodies: Sequence[Body]) -> Body:
    """What all chats begin with would be cached in production, so it is here too.

    That is their system prompt, or else the one that the chat template adds.
    """
    systems = [_system_prompt(body) for body in bodies]
    if "messages" in bodies[0] and systems.count(systems[0]) == len(systems):
        return _greeting(systems[0]) | {k: v for k, v in bodies[0].items() if k == "tools"}
    return {"prompt": "Hello", "max_tokens": 2} if _generates(bodies[0]) else bodies[0]


def _system_prompt(body: Body) -> list[Body]:
    match body:
        case {"messages": [{"role": "system" | "developer"} as message, *_]}:
            return [dict(message)]
    return []


def _greeting(system: list[Body]) -> Body:
    return {"messages": [*system, user("Hello")], "max_tokens": 2}
