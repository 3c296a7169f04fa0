"""One workload on one server, and the cell of results that it leaves."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from bench.compare.columns import FLAGS, GATEWAY, NGINX, RELEASE, Setup
from bench.models import large_model
from bench.servers import Server
from llama_gateway.tools.load.client import Client
from llama_gateway.tools.load.result import Result


@dataclass
class Cell:
    workload: str
    column: str
    round: int
    options: str  # what set this run apart from the standard one
    samples: dict[str, list[float]] = field(default_factory=dict)
    requests: int = 0
    errors: dict[str, int] = field(default_factory=dict)
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefilled_tokens: int = 0
    front_mb: float = 0
    engine_mb: float = 0
    engine_argv: list[str] = field(default_factory=list)
    start_seconds: float = 0
    commit: str = ""
    tuned: dict[str, str] = field(default_factory=dict)  # the settings of the tuned column
    tuned_on: str = ""  # the workload that they were found for


@dataclass
class Trial:
    server: Server
    client: Client
    cell: Cell
    rng: Random  # seeded alike in every column of a round, and in no two rounds
    scale: float
    overload_rate: float

    def sized(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def tally(self, results: Sequence[Result]) -> Sequence[Result]:
        """Count the work, so that the report can show when two columns did not do the same."""
        cell = self.cell
        cell.requests += len(results)
        for result in results:
            if result.error:
                cell.errors[result.error] = cell.errors.get(result.error, 0) + 1
            else:
                cell.prompt_tokens += result.prompt_tokens
                cell.generated_tokens += result.tokens
                cell.prefilled_tokens += result.prompt_tokens - result.cached_tokens
        return results


# Each step yields one sample of some metrics. Interleaved columns take turns between steps.
Steps = AsyncGenerator[dict[str, float], None]


@dataclass(frozen=True)
class Workload:
    steps: Callable[[Trial], Steps] | None  # The ceiling sends no requests.
    seconds: float  # roughly what one column takes on two cores, for the estimate
    setup: Setup = field(default_factory=Setup)
    columns: tuple[str, ...] = (NGINX, FLAGS, RELEASE, GATEWAY)
    path: str = "/v1/chat/completions"
    interleaved: bool = False
    once: bool = False  # in the first round only, to keep the whole run short
    repeats: int = 1  # in each round, where fresh servers give only one quick sample
    sheds_load: bool = False  # errors are what it measures
    shares_server: bool = False  # with the others that say so, because its start is slow
    counts_prefill: bool = False

    @property
    def large(self) -> bool:
        return self.setup.model is large_model
