"""The host's NVIDIA driver, and CUDA's libraries for drivers older than the engine needs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from llama_supervisor.machine import ROOT, read

_COMPATIBILITY = "usr/local/cuda/compat"
_VERSION = re.compile(r"\d{3,}(?:\.\d+)+")


@dataclass(frozen=True)
class Nvidia:
    driver: str  # its version, or "" where that cannot be read
    compatibility: Path | None  # the libraries to use in place of the driver's own


def find_nvidia(environ: Mapping[str, str], root: Path = ROOT) -> Nvidia | None:
    """Look for a GPU in /dev, because /proc shows the host's driver to containers without one."""
    hidden = environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any((root / "dev").glob("nvidia[0-9]*")):
        return None
    driver = _version(read(root / "proc/driver/nvidia/version"))
    folder = root / _COMPATIBILITY
    shipped = _version((folder / "libcuda.so.1").resolve().name)
    # The compatibility libraries are only for older drivers. On a newer one they make CUDA fail.
    older = driver and shipped and _numbers(driver) < _numbers(shipped)
    return Nvidia(driver, folder if older else None)


def library_path(nvidia: Nvidia | None, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that makes the engine load the compatibility libraries, if it must."""
    if not (nvidia and nvidia.compatibility):
        return {}
    folders = (str(nvidia.compatibility), environ.get("LD_LIBRARY_PATH"))
    return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def _version(text: str) -> str:
    return found[0] if (found := _VERSION.search(text)) else ""


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
