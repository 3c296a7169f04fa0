"""Choose the llama-server to run: the named one, our build, one on PATH, or a new install."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from llama_supervisor.binary.install import install_engine
from llama_supervisor.cache import cache_dir
from llama_supervisor.errors import StartupError
from llama_supervisor.machine import cpu_flags

NAME = "llama-server"
ESTIMATOR = "llama-fit-params"  # Sizing looks for it beside the engine.


def find_engine(named: str | None, environ: Mapping[str, str]) -> Path:
    search_path = environ.get("PATH", os.defpath)
    if named:
        return _named_engine(named, search_path)
    # Our own build beats PATH, because the user compiled it to replace the engine they had.
    with suppress(StartupError):  # without a cache folder, nothing can have been built
        if (built := built_engine_path()).exists():
            return built
    if found := shutil.which(NAME, path=search_path):
        return Path(found).absolute()
    return install_engine()


def built_engine_path() -> Path:
    """The path depends on the CPU, since machines with different CPUs may share a home folder."""
    cpu = " ".join([os.uname().machine, *sorted(cpu_flags())])
    return cache_dir() / "engines" / f"built-{hashlib.sha256(cpu.encode()).hexdigest()[:8]}" / NAME


def _named_engine(named: str, search_path: str) -> Path:
    path = os.path.expanduser(named)  # noqa: PTH111 (Path raises without a home)
    for candidate in (path, f"{path}/{NAME}", f"{path}/bin/{NAME}"):
        if found := shutil.which(candidate, path=search_path):
            return Path(found).absolute()
    problem = "is not executable" if Path(path).is_file() else "does not exist"
    if Path(path).is_dir():
        problem = f"is a folder without {NAME}"
    raise StartupError(
        f"LLAMA_GATEWAY_ENGINE is {named}, which {problem}. "
        f"Set it to the path of {NAME}, or unset it to have one installed."
    )
