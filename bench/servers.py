"""Start the servers that are measured, on loopback, and read their memory and CPU time."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
import psutil

MB = 1e6
GATEWAY_PROGRAM = str(Path(sys.executable).with_name("llama-gateway"))
_MODEL_SETTINGS = ("SM_LLAMA", "LLAMA_ARG_", "LLAMA_API_KEY", "SAGEMAKER_", "HF_MODEL_ID")
_PREFILLED = re.compile(rb"^llamacpp[:_]prompt_tokens_total\S* (\S+)", re.MULTILINE)
_START_SECONDS = 600  # the first start may install the engine and convert the model


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]


@dataclass
class Server:
    """The process that listens on `port`. It may be the gateway, nginx or a bare engine."""

    process: psutil.Popen
    port: int
    log: Path
    started: float = field(default_factory=time.perf_counter)
    upstream: "Server | None" = None  # nginx's engine
    health: str = "/health"

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def call(self, path: str, body: object = None, timeout: float = 5) -> tuple[int | None, bytes]:
        """GET, or POST if there is a body. The status is None when nothing answers."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        try:
            data = None if body is None else orjson.dumps(body)
            connection.request("POST" if data else "GET", path, data)
            response = connection.getresponse()
            return response.status, response.read()
        except OSError:
            return None, b""
        finally:
            connection.close()

    def status(self, path: str | None = None) -> int | None:
        return self.call(path or self.health)[0]

    def prefilled_tokens(self) -> int | None:
        """The engine's own count, which includes what a front prefills for itself."""
        status, page = self.call("/metrics")
        counts = _PREFILLED.findall(page) if status == 200 else []
        return round(sum(map(float, counts))) if counts else None

    def wait_ready(self) -> float:
        """Return the seconds since the start."""
        first = self.upstream or self
        while self.status() != 200:
            for server in (self, first):
                late = time.perf_counter() - server.started > _START_SECONDS
                if late or server.process.poll() is not None:
                    lines = server.log.read_text(errors="replace")[-3000:]
                    raise SystemExit(f"A server did not become ready. Its last lines:\n{lines}")
            time.sleep(0.01)
        return time.perf_counter() - first.started

    def engine(self) -> psutil.Process | None:
        """The engine behind this front, while there is one. Ollama calls it a runner."""
        if self.upstream:
            return self.upstream.process
        for child in self.process.children():
            with suppress(psutil.Error):
                if any(word.endswith(".sock") or word == "runner" for word in child.cmdline()):
                    return child
        return None

    def logged_requests(self) -> list[dict[str, Any]]:
        """The gateway's line for each request that has ended."""
        records = []
        for line in self.log.read_bytes().splitlines():
            with suppress(orjson.JSONDecodeError):
                records.append(orjson.loads(line))
        return [each for each in records if isinstance(each, dict) and "outcome" in each]

    def _helpers(self) -> list[psutil.Process]:
        engine = self.engine()
        return [child for child in self.process.children() if child != engine]

    def front_mb(self) -> float:
        """Resident memory now. Pages that workers share with their parent count once."""
        own = sum(helper.memory_full_info().uss for helper in self._helpers())
        return float(self.process.memory_info().rss + own) / MB

    def engine_mb(self) -> float:
        return peak_mb(self.engine() or self.process)

    def front_descriptors(self) -> int:
        return sum(each.num_fds() for each in (self.process, *self._helpers()))

    def front_cpu_seconds(self) -> float:
        # Linux's clock id for another process: psutil counts in 10 ms ticks, too coarse for nginx.
        return sum(time.clock_gettime(~p.pid << 3 | 2) for p in (self.process, *self._helpers()))


def peak_mb(process: psutil.Process) -> float:
    """Peak resident memory, a mapped model included."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MB


def environment(**extra: str) -> dict[str, str]:
    """Ours, without model settings that only one side would read."""
    return {k: v for k, v in os.environ.items() if not k.startswith(_MODEL_SETTINGS)} | extra


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def running(command: Command, port: int, grace: float) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        started = time.perf_counter()
        process = psutil.Popen(
            command.argv, env=command.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            yield Server(process, port, Path(log.name), started)
        finally:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                for survivor in psutil.wait_procs(family, grace)[1]:
                    survivor.kill()
            process.wait()


@contextmanager
def gateway(
    arguments: Sequence[str], env: Mapping[str, str], wrapper: Sequence[str] = ()
) -> Iterator[Server]:
    port = free_port()
    own = environment(LLAMA_GATEWAY_HOST="127.0.0.1", SAGEMAKER_BIND_TO_PORT=str(port))
    with running(
        Command([*wrapper, GATEWAY_PROGRAM, "serve", *arguments], own | {**env}), port, 5
    ) as it:
        yield it


@contextmanager
def engine(command: Command, port: int | None = None) -> Iterator[Server]:
    port = port or free_port()
    argv = [*command.argv, "--host", "127.0.0.1", "--port", str(port)]
    with running(Command(argv, command.env), port, 0) as server:
        yield server


@contextmanager
def nginx(command: Command, wrapper: Sequence[str] = ()) -> Iterator[Server]:
    """nginx in front of the engine that `command` starts."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not program:
        raise SystemExit("The baseline needs nginx. Install it, as with `apt install nginx`.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # under root, the workers run as nobody
        upstream = stack.enter_context(engine(Command([*wrapper, *command.argv], command.env)))
        while (port := free_port()) == upstream.port:
            pass
        template = Path(__file__).with_name("nginx.conf").read_text()
        (folder / "nginx.conf").write_text(template % {"port": port, "engine": upstream.url})
        argv = [*wrapper, program, "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]
        server = stack.enter_context(running(Command(argv, environment()), port, 5))
        server.upstream = upstream
        yield server


def engine_command(
    arguments: Sequence[str], env: Mapping[str, str], wrapper: Sequence[str] = ()
) -> Command:
    """How a gateway that is started so runs its engine, without its private paths."""
    with gateway(arguments, env, wrapper) as server:
        server.wait_ready()
        process = server.engine()
        if process is None:
            raise SystemExit("The gateway is ready, but no child of it listens on a socket file.")
        argv = process.cmdline()
        for flag in {"--host", "--slot-save-path"}.intersection(argv):
            del argv[argv.index(flag) : argv.index(flag) + 2]
        return Command(argv, process.environ())
