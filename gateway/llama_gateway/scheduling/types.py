"""What the scheduler is told of a request and of a backend."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

MEDIA_TOKENS = 1024  # A guess for one image or clip, since only the projector knows.
CHARS_PER_TOKEN = 4
RECHECK_SECONDS = 0.05

Handle: TypeAlias = Any  # The owner's object for a replica, which the scheduler only hands back.


@dataclass(frozen=True, slots=True)
class Capacity:
    slots: int = 1
    context: int = 0  # The tokens that one request may hold, or 0 if that is unknown.
    shared_tokens: int | None = None  # The size of the KV cache, where the slots share one.
    placing: bool = False  # Whether the gateway chooses each request's slot.
    copies_prompts: bool = False  # Whether a prefilled prompt can be copied to another slot.
    is_divided: bool = False  # It serves several scopes, which must not share cached prompts.


@dataclass(frozen=True, slots=True)
class Demand:
    """What a request will take of a backend, judged from its body."""

    slots: int = 1
    choices: int = 1  # For each prompt.
    prompt: int = 0  # Tokens in all its prompts, estimated or counted.
    margin: int = 0  # How far an estimate of `prompt` may fall short. A shared cache reserves it.
    limit: int | None = 0  # The most tokens that each slot may generate. None is unlimited.
    exhaustive: bool = False  # It will generate all of `limit`.
    media: int = 0  # Images and clips.
    media_tokens: int = 0  # Their part of `prompt`, which is always an estimate.
    text: str = ""  # Its prompts, in the order of a chat template.
    adapter: str = ""  # Equal prompts share no cache under different LoRA adapters.
    adapter_name: str = ""  # The name of the adapter that it chose, if any.
    scope: str = ""  # Nor do prompts under different API keys, or with a different `cache_salt`.
    cacheable: bool = False  # It has no media, and allows the use of a cached prompt.
    prefix: tuple[int, ...] = ()  # From `prefix_of`. Empty if it can share no cached prompt.
    placeable: bool = False  # The gateway can tell the engine which slot to use.
    own_slot: int | None = None  # The slot that its caller named.

    @property
    def sharing(self) -> tuple[str, str]:
        """Only prompts for which this is equal may share cached tokens."""
        return self.scope, self.adapter


class Isolation(Enum):
    """How long a request runs alone, so that a crash which it causes harms no other."""

    NONE = auto()
    BRIEF = auto()  # Until shortly after its first token.
    FULL = auto()


class Outcome(Enum):
    FINISHED = auto()
    FAILED = auto()  # It was refused, or the backend ended it with an error.
    CANCELLED = auto()  # The gateway closed the connection before the answer ended.
    ABANDONED = auto()  # Cancelled because its caller hung up with nothing received.
