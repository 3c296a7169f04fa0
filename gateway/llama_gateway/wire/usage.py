"""Token counts. llama-server's `timings` are read here, and each API's own form in its module."""

from dataclasses import dataclass
from typing import Any

_NUMBERS = (int, float)  # `True` is no count.


@dataclass(slots=True)
class Usage:
    prompt: int = 0  # Cached tokens are included.
    cached: int = 0
    generated: int = 0
    generation_seconds: float | None = None

    def read_timings(self, record: dict[str, Any]) -> None:
        if isinstance(timings := record.get("timings"), dict):
            self.cached = count(timings, "cache_n")
            self.prompt = self.cached + count(timings, "prompt_n")
            self.generated = count(timings, "predicted_n")
            self.generation_seconds = count(timings, "predicted_ms") / 1000


def total(choices: list[Usage], per_prompt: int) -> Usage:
    """Add up an answer's choices. Each choice reports its prompt, which was prefilled only once."""
    repeats, prompt, cached, generated = min(per_prompt, len(choices)), 0, 0, 0
    for each in choices:
        prompt += each.prompt
        cached += each.cached
        generated += each.generated
    return Usage(prompt // repeats, cached // repeats, generated)


def count(fields: object, name: str) -> int:
    """A count from a backend's JSON, or 0 where it is missing or is no number."""
    value = fields.get(name, 0) if type(fields) is dict else 0
    return int(value) if type(value) in _NUMBERS and value > 0 else 0
