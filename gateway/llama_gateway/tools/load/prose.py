"""Natural text for prompts: the English paragraphs of Python's own reference manual."""

import itertools
from functools import cache
from pydoc_data.topics import topics
from random import Random


@cache
def _paragraphs() -> list[str]:
    """Code, tables and grammar are indented or full of symbols, and are left out."""
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    texts = (" ".join(block.split()) for block in blocks if not block.startswith("   "))
    return [
        text
        for text in dict.fromkeys(texts)
        if len(text) > 80 and sum(c.isalpha() or c == " " for c in text) > 0.93 * len(text)
    ]


class Prose:
    """Seeded passages. Each begins at another sentence, so none finds another in a cache.

    The text is divided in two. Settings are tuned on one half, and judged on the `held_out` one.
    """

    def __init__(self, rng: Random, *, held_out: bool = False) -> None:
        self._words = " ".join(_paragraphs()[held_out::2]).split()
        starts = [index for index in range(len(self._words)) if self._words[index - 1][-1] == "."]
        self._starts = itertools.cycle(rng.sample(starts, len(starts)))

    def passage(self, words: int) -> str:
        start = next(self._starts)
        return " ".join(itertools.islice(itertools.cycle(self._words), start, start + words))
