"""The contract of a built CPU image. `make test-image` runs this, as root and with buildah."""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from llama_gateway.tools.sagemaker.stream import read_records, text_of
from tests.support.gateway import Gateway, free_port, wait_for
from tests.support.real_models import chat_model

HERE = Path(__file__).parent
PARIS = "The capital of France is Paris."
CHAT = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 8,
    "temperature": 0,
}


def output(*command):
    return subprocess.check_output(command, text=True).strip()


@dataclass
class Image:
    root: Path
    config: dict
    models: Path

    def command(self, user, *command, **env):
        settings = [*self.config["Env"], *(f"{name}={value}" for name, value in env.items())]
        namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
        contain = [HERE / "contain.sh", self.root, str(user), self.models]
        return [*namespaces, *contain, "env", "-i", *settings, *command]

    @contextmanager
    def run(self, user, port, *command, **env):
        env |= {"LLAMA_GATEWAY_HOST": "127.0.0.1"}
        with tempfile.NamedTemporaryFile() as log:
            process = subprocess.Popen(self.command(user, *command, **env), stdout=log, stderr=log)
            gateway = Gateway(process, port, Path(log.name))
            try:
                gateway.wait_ready()
                yield gateway
            except BaseException:
                print(gateway.log[-6000:])
                raise
            finally:
                process.kill()
                process.wait()

    def healthy(self, gateway, user):
        _, *check = self.config["Healthcheck"]["Test"]
        enter = ["nsenter", f"-t{init(gateway).pid}", "-m", "-p", "-r", f"-S{user}", f"-G{user}"]
        return subprocess.call([*enter, "env", "-i", *self.config["Env"], *check]) == 0


def init(gateway):
    """The container's PID 1."""
    [process] = psutil.Process(gateway.process.pid).children()
    return process


@pytest.fixture(scope="module")
def image():
    assert os.geteuid() == 0, "These tests make mounts and change users, so run them as root."
    name = os.environ["IMAGE"]
    config = json.loads(output("buildah", "inspect", "--type", "image", name))["Docker"]["config"]
    container = output("buildah", "from", "--pull-never", name)
    try:
        with tempfile.TemporaryDirectory() as models:
            Path(models).chmod(0o755)
            Path(shutil.copy(chat_model(), Path(models, "model.gguf"))).chmod(0o644)
            yield Image(Path(output("buildah", "mount", container)), config, Path(models))
    finally:
        output("buildah", "rm", container)


@pytest.mark.parametrize("user", [0, 1000])
def test_sagemakers_contract(image, user):
    port = free_port()
    env = {"SAGEMAKER_BIND_TO_PORT": port, "SM_LLAMA_CPP_THREADS": 1}
    with image.run(user, port, *image.config["Entrypoint"], "serve", **env) as gateway:
        [engine] = init(gateway).children()
        assert (engine.uids().real, engine.cmdline()[0]) == (user, "/opt/llama.cpp/llama-server")
        assert gateway.post("/ping", b"").status == 200
        assert image.healthy(gateway, user)
        assert PARIS.encode() in gateway.post("/invocations", CHAT).body

        engine.kill()
        wait_for(lambda: gateway.post("/invocations", CHAT).status == 200, "a new engine")

        long = CHAT | {"stream": True, "max_tokens": 48, "ignore_eos": True}
        connection = gateway.send("POST", "/invocations", long)
        stream = connection.getresponse()
        init(gateway).terminate()
        assert "".join(map(text_of, read_records(stream))).startswith(PARIS)
        assert gateway.process.wait(30) == 0


def kserves_own_arguments():
    fixed = "--host 0.0.0.0 --port 8080 --model /mnt/models/model.gguf --alias {{.Name}}"
    return [*fixed.split(), "--ctx-size", "2048", "--metrics"]


def our_runtimes_arguments():
    runtime = yaml.safe_load((HERE.parent / "examples/kserve/runtime.yaml").read_text())
    return runtime["spec"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (None, kserves_own_arguments()),
        (None, our_runtimes_arguments()),
        ("llama-cpp-fserve", our_runtimes_arguments()),
    ],
    ids=["kserve", "example", "flyte"],
)
def test_bare_arguments(image, program, arguments):
    port = free_port()
    here = {"0.0.0.0": "127.0.0.1", "8080": str(port), "{{.Name}}": "chat"}
    start = [program] if program else image.config["Entrypoint"]
    with image.run(1000, port, *start, *(here.get(word, word) for word in arguments)) as gateway:
        assert gateway.get("/health").status == 200
        assert gateway.post("/v1/chat/completions", CHAT).json()["model"] == "chat"
        assert image.healthy(gateway, 1000)


def test_the_engine_has_its_web_ui_and_the_hosts_instructions(image):
    port = free_port()
    command = (*image.config["Entrypoint"], *image.config["Cmd"])
    with image.run(4242, port, *command, SAGEMAKER_BIND_TO_PORT=port) as gateway:
        page = gateway.get("/", {"Accept-Encoding": "gzip"})
        assert (page.status, page.headers.get_content_type()) == (200, "text/html")
        [engine] = init(gateway).children()
        [variant] = set(
            re.findall(r"libggml-cpu-(.+)\.so", Path(f"/proc/{engine.pid}/maps").read_text())
        )
    print("CPU variant:", variant)
    if platform.machine() == "x86_64" and " avx " in Path("/proc/cpuinfo").read_text():
        assert variant not in ("x64", "sse42")  # every other one is compiled with AVX


def test_the_health_check_fails_without_a_gateway(image):
    _, *check = image.config["Healthcheck"]["Test"]
    result = subprocess.run(image.command(1000, *check), capture_output=True)
    assert (result.returncode, result.stderr) == (1, b"")


def test_a_missing_model_ends_the_container(image):
    command = image.command(
        1000,
        *image.config["Entrypoint"],
        "serve",
        "/absent.gguf",
        SAGEMAKER_BIND_TO_PORT=free_port(),
        LLAMA_GATEWAY_HOST="127.0.0.1",
    )
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode > 0
    assert "/absent.gguf" in result.stdout + result.stderr


def test_only_tmp_is_writable(image):
    probe = "for d in / /root /opt/ml/model /tmp; do touch $d/x 2>&- && echo $d; done"
    assert output(*image.command(0, "sh", "-c", probe)) == "/tmp"


def test_contents(image):
    labels = image.config["Labels"]
    assert labels["com.amazonaws.sagemaker.capabilities.accept-bind-to-port"] == "true"
    tools = "for t in cc c++ gcc g++ gcc-14 g++-14 clang cmake npm sh; do command -v $t; done"
    assert [Path(found).name for found in output(*image.command(0, "sh", "-c", tools)).split()] == [
        "sh"
    ]
    output(*image.command(1000, "python", "-c", "import boto3"))
    assert "--fit-print" in output(*image.command(1000, "llama-fit-params", "--help"))
    for folder in ("", "opt/llama.cpp", "opt/llama-gateway"):
        size = int(output("du", "-sb", image.root / folder).split()[0])
        print(f"Size of /{folder}: {size / 1e6:.0f} MB")
