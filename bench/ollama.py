"""Ollama with its defaults, on loopback and with its cloud features off, serving our GGUF file."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from bench import servers
from bench.servers import Command, Server
from llama_supervisor.cache import cache_dir, ensure

MODEL = "bench"


def find(named: str) -> str:
    if not (program := shutil.which(named)):
        raise SystemExit(
            f"The ollama column needs Ollama, and {named} was not found. Install conda-forge's "
            "`ollama` and name it with --ollama, or leave the column out with --columns."
        )
    return program


def unloaded(
    program: str, model: Path, wrapper: Sequence[str] = ()
) -> AbstractContextManager[Server]:
    return _running(program, _home(program, model), wrapper)


@contextmanager
def serving(program: str, model: Path, wrapper: Sequence[str] = ()) -> Iterator[Server]:
    """Ollama loads a model at its first request, so that is done here, as part of its start."""
    with unloaded(program, model, wrapper) as server:
        status, answer = server.call("/api/generate", {"model": MODEL}, timeout=300)
        if status != 200:
            raise SystemExit(f"Ollama did not load the model: {status} {answer[:300]!r}")
        yield server


def _home(program: str, model: Path) -> Path:
    """A home folder into which the model has been imported, so that the user's is left alone."""

    def make(home: Path) -> None:
        home.mkdir()
        (home / "Modelfile").write_text(f'FROM "{model}"\n')
        with _running(program, home) as server:
            command = [program, "create", MODEL, "--file", str(home / "Modelfile")]
            env = _environment(home, server.port)
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"Ollama did not import {model}:\n{done.stderr[-1000:]}")

    return ensure(cache_dir() / "bench" / f"ollama-{model.stem}", make)


@contextmanager
def _running(program: str, home: Path, wrapper: Sequence[str] = ()) -> Iterator[Server]:
    port = servers.free_port()
    command = Command([*wrapper, program, "serve"], _environment(home, port))
    with servers.running(command, port, 5) as server:
        server.health = "/api/version"
        server.wait_ready()
        yield server


def _environment(home: Path, port: int) -> dict[str, str]:
    ours = {k: v for k, v in servers.environment().items() if not k.startswith("OLLAMA_")}
    return ours | {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
