"""Which llama-server to run."""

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


def find_engine(named: str | None, environ: Mapping[str, str]) -> Path:
    search_path = environ.get("PATH", os.defpath)
    if named:
        return _named_engine(named, search_path)
    # Whoever compiled an engine meant it to replace the one that they had.
    with suppress(StartupError):  # with no cache there is no build
        if (built := built_engine_path()).exists():
            return built
    if found := shutil.which(NAME, path=search_path):
        return Path(found).absolute()
    return install_engine()


def built_engine_path() -> Path:
    """Named for the CPU, since a home folder may be shared with machines that cannot run it."""
    cpu = " ".join([os.uname().machine, *sorted(cpu_flags())])
    return cache_dir() / "engines" / f"built-{hashlib.sha256(cpu.encode()).hexdigest()[:8]}" / NAME


def _named_engine(named: str, search_path: str) -> Path:
    path = os.path.expanduser(named)  # noqa: PTH111 (Path's raises without a home)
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
