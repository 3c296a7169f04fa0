"""The headline workloads, in natural text. The same shapes make the traffic that is tuned on."""

from dataclasses import dataclass
from random import Random

from bench import ollama
from bench.compare.trial import Steps, Trial
from llama_gateway.tools.load.client import closed_loop
from llama_gateway.tools.load.prompts import Body, chat, user
from llama_gateway.tools.load.prose import Prose
from llama_gateway.tools.load.stats import summarize

# Ollama has no ignore_eos, so the question asks for more than any answer has room for.
_TASK = "Explain at length:"
_PATIENCE = 900
WARM = "warm tokens/s"


@dataclass(frozen=True)
class Shape:
    """In each wave, every caller sends one request. Shared words are new in each wave."""

    callers: int
    words: int
    tokens: int
    shared_words: int = 0
    waves: int = 1
    warm_waves: int = 0  # These follow, and are measured apart.

    def wave(self, prose: Prose, scale: float = 1) -> list[Body]:
        """A `scale` below 1 shortens the requests, for a quick trial."""
        words, tokens, shared = (
            max(1, round(each * min(scale, 1)))
            for each in (self.words, self.tokens, self.shared_words)
        )
        system = [{"role": "system", "content": prose.passage(shared)}] if self.shared_words else []
        return [
            chat([*system, user(f"{_TASK} {prose.passage(words)}")], tokens)
            | {"model": ollama.MODEL}
            for _ in range(self.callers)
        ]

    def for_tuning(self, scale: float) -> list[Body]:
        prose = Prose(Random(0))
        return [body for _ in range(32) for body in self.wave(prose, scale)]

    async def steps(self, trial: Trial) -> Steps:
        prose = Prose(trial.rng, held_out=True)
        for metric in ["tokens/s"] * trial.sized(self.waves) + [WARM] * self.warm_waves:
            bodies = self.wave(prose, trial.scale)
            sent = closed_loop(lambda b: trial.client.send(b, _PATIENCE), bodies, self.callers)
            yield {metric: summarize(trial.tally(await sent)).tokens_per_second}


SHAPES = {
    # In the first wave, each new slot also prefills the chat template's own system prompt.
    "1.7b-16-callers": Shape(callers=16, words=40, tokens=32, warm_waves=1),
    "1.7b-rag": Shape(callers=4, words=400, tokens=16),
    "1.7b-one-caller": Shape(callers=1, words=40, tokens=48, waves=4),
    "1.7b-shared-prompt": Shape(callers=12, words=12, tokens=24, shared_words=600),
}
