"""Run the installed `llama-gateway serve` as users do, and talk to it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = str(Path(sys.executable).with_name("llama-gateway"))
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
TWO_THREADS = ("--threads", min(2, _CORES))  # For the tests that compute the most.
_MARKER = "log-marker-"
_SETTINGS = ("SM_LLAMA", "LLAMA_ARG_", "LLAMA_API_KEY", "SAGEMAKER_", "HF_MODEL_ID")


def wait_for(condition, what, seconds=60):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def clean_environ(**extra):
    """This process's environment, without model settings. LLAMA_GATEWAY_ENGINE picks the build."""
    return {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)} | extra


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class Gateway:
    process: subprocess.Popen
    port: int
    log_path: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def written_log(self):
        """What has reached the file. The gateway writes it a moment late, so only poll this."""
        return self.log_path.read_text(errors="replace")

    @property
    def log(self):
        """All that the gateway has logged until now, but for an engine's very latest lines.

        Lines are written in order, so this makes a request that is logged, and waits for its line.
        """
        marker = f"{_MARKER}{uuid.uuid4().hex}"
        if self.process.poll() is None:
            with suppress(ConnectionError):  # It may not listen yet, or no longer.
                self.get("/invocations", {"X-Request-Id": marker})
                self.wait_log(marker)
        lines = self.written_log.splitlines(keepends=True)
        return "".join(line for line in lines if _MARKER not in line)

    def wait_log(self, text):
        wait_for(lambda: text in self.written_log, f"{text!r} in the log")

    def send(self, method, path, body=None, headers=None):
        """Start a request and return its connection. A dict or list is sent as JSON."""
        headers = dict(headers or {})
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
            headers.setdefault("Content-Type", "application/json")
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=240)
        connection.request(method, path, body, headers)
        return connection

    def request(self, method, path, body=None, headers=None):
        connection = self.send(method, path, body, headers)
        try:
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def ping(self):
        """The status of /ping, or None while nothing listens."""
        with suppress(ConnectionError):
            return self.get("/ping").status

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, f"the gateway exited:\n{self.log}"
            return self.ping() == 200

        wait_for(ready, "the gateway to be ready", 240)

    def metric(self, name, **labels):
        """The sum of the samples of `name` that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def engine(self, backend="main"):
        """The process of a backend's engine, known by its socket: NAME.sock or NUMBER-NAME.sock."""
        socket_name = re.compile(rf"/(\d+-)?{re.escape(backend)}\.sock$")
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):  # Another backend's engine may just have died.
                if any(map(socket_name.search, child.cmdline())):
                    return child
        raise LookupError(f"no engine is running for {backend}")


@contextmanager
def running_gateway(*arguments, env=None, ready=True, command=(COMMAND, "serve")):
    port = free_port()
    own = {"LLAMA_GATEWAY_HOST": "127.0.0.1", "SAGEMAKER_BIND_TO_PORT": str(port)}
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            [*command, *map(str, arguments)],
            env=clean_environ(**own | (env or {})),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        gateway = Gateway(process, port, Path(log.name))
        try:
            if ready:
                gateway.wait_ready()
            yield gateway
        finally:
            process.terminate()
            try:
                process.wait(35)
            finally:
                process.kill()
                print(gateway.written_log[-6000:])  # pytest shows it when the test failed
