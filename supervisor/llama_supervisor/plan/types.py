"""The stages of planning an engine: EngineSpec, then ResolvedEngine, then EnginePlan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llama_supervisor.binary.probe import EngineBinary
from llama_supervisor.flags.read import EngineFlags
from llama_supervisor.launch import LaunchPlan
from llama_supervisor.models.types import Kind, ModelFiles


@dataclass(frozen=True)
class EngineSpec:
    """What the user asked of one llama-server."""

    name: str
    arguments: tuple[str, ...]  # as typed after `serve`: [MODEL] [llama-server arguments]
    environ: Mapping[str, str] = field(repr=False)
    primary: bool = True  # only the primary engine takes its settings from the environment


@dataclass(frozen=True)
class ResolvedEngine:
    """Everything that sizing and the command line need, so that neither does any I/O."""

    name: str
    binary: EngineBinary
    flags: EngineFlags = field(repr=False)  # the user's flags, except those that name model sources
    files: ModelFiles
    env: Mapping[str, str] = field(repr=False)
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    adapter_bytes: int = 0
    downloads: Path | None = None  # the folder in which the engine saves its --model-url

    @property
    def gpu_memory(self) -> int:
        """The total bytes of the GPUs that this engine uses, or 0 if it runs on the CPU."""
        declined = self.flags.text("--gpu-layers") == "0" or self.flags.text("--device") == "none"
        return 0 if declined else self.binary.gpu_memory


@dataclass(frozen=True)
class Choice:
    """One flag of the engine's command, and why it is there."""

    flag: str
    values: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class EnginePlan:
    launch: LaunchPlan
    files: ModelFiles
    choices: tuple[Choice, ...]
    shared_cache: bool  # whether the slots draw on one KV cache, which /props does not reveal
    cache_tokens: int | None  # a shared cache's size, where it exceeds one request's context
    connections: int  # how many the gateway may hold open: --threads-http is above it
    embeds: bool
    reranks: bool
    api_keys: tuple[str, ...] = field(repr=False)
    slots: int = 4
    context: int | None = None  # tokens that one request may use; None where the engine chooses
    places_requests: bool = False  # whether the gateway should choose each request's slot
    saves_prompts: bool = False  # whether the gateway gave it a folder to save slots in
    memory: int = 0  # host bytes promised to this engine: its weights and what sizing gave it

    @property
    def generates(self) -> bool:
        return self.files.model is None or self.files.model.kind is Kind.GENERATIVE
