"""Everything needed to start one child and to reach it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class LaunchPlan:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)  # the child's whole environment, secrets included
    address: str  # the path of a Unix socket, or "http://host:port"
    health_path: str = "/health"
    cwd: str | None = None

    @property
    def socket(self) -> Path | None:
        return None if self.address.startswith("http://") else Path(self.address)
