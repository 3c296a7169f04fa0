"""The GPUs that an engine lists as it starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_GPU = re.compile(
    r"- ((CUDA|ROCm|Vulkan|SYCL|MUSA|MTL|Metal)\d*) *: *(.*) \((\d+) MiB, (\d+) MiB free\)"
)
# The engine does not log whether a GPU has memory of its own, so the name has to tell. A card that
# is not recognised is only given less than it could take, since it also counts against the host.
_CARD = re.compile(r"NVIDIA|Tesla|Quadro|Instinct|Radeon\S* (RX|PRO|AI)|Arc\S* (Pro )?[AB]\d", re.I)
_NOT_A_CARD = re.compile(r"Tegra|Orin|Thor|GB10|Vega \d+ Graphics")


@dataclass(frozen=True)
class Gpu:
    name: str  # The engine's name for it, such as CUDA0.
    backend: str
    description: str
    total: int
    free: int  # The bytes that were free when the engine was asked.

    @property
    def integrated(self) -> bool:
        """Whether its memory is the host's."""
        is_card = self.backend in ("CUDA", "MUSA") or _CARD.search(self.description)
        return not is_card or bool(_NOT_A_CARD.search(self.description))


def read_gpus(start_log: str) -> tuple[Gpu, ...]:
    return tuple(
        Gpu(name, backend, description, int(total) << 20, int(free) << 20)
        for name, backend, description, total, free in _GPU.findall(start_log)
    )


def used_by_default(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """The engine uses each card once, and an integrated GPU only if there is no card.

    A build with both CUDA and Vulkan lists a card twice, and Vulkan may add its driver's name.
    """
    cards: list[Gpu] = []
    for gpu in gpus:
        others = (card.description for card in cards if card.backend != gpu.backend)
        if not gpu.integrated and not gpu.description.startswith(tuple(others)):
            cards.append(gpu)
    return tuple(cards or gpus)
