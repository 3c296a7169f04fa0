"""The contract of a built CPU image. `make test-image` runs this, as root and with buildah."""

import json
import os
import platform
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest
import yaml

from llama_gateway.tools.sagemaker.stream import read_records, text_of
from tests.support.adapters import FOLDER, TRAINED
from tests.support.gateway import Gateway, free_port, wait_for
from tests.support.real_models import chat_model
from tests.support.sagemaker import boto3_client, local_runtime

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
    files: Path  # The container sees this as /opt/ml.

    def command(self, user, *command, **env):
        env["LLAMA_GATEWAY_ENGINE_URL"] = "off"
        settings = [*self.config["Env"], *(f"{name}={value}" for name, value in env.items())]
        namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
        contain = [HERE / "contain.sh", self.root, str(user), self.files]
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
                print(gateway.written_log[-6000:])
                raise
            finally:
                # A change of user undoes --kill-child, so end the container's PID 1 ourselves.
                with suppress(psutil.NoSuchProcess):
                    for child in psutil.Process(process.pid).children():
                        child.kill()
                process.kill()
                process.wait()

    def on_sagemaker(self, user=0, **env):
        """Start it as SageMaker does."""
        env |= {"SAGEMAKER_BIND_TO_PORT": (port := free_port()), "SM_LLAMA_CPP_THREADS": 1}
        return self.run(user, port, *self.config["Entrypoint"], "serve", **env)

    def healthy(self, gateway, user):
        _, *check = self.config["Healthcheck"]["Test"]
        enter = ["nsenter", f"-t{init(gateway).pid}", "-m", "-p", "-r", f"-S{user}", f"-G{user}"]
        return subprocess.call([*enter, "env", "-i", *self.config["Env"], *check]) == 0


def init(gateway):
    """The container's PID 1."""
    [process] = psutil.Process(gateway.process.pid).children()
    return process


def lay_out(files):
    """Put a model and an adapter component where SageMaker would unpack them."""
    (files / "model").mkdir()
    shutil.copy(chat_model(), files / "model/model.gguf")
    shutil.copytree(FOLDER / "pirate", files / "models/pirate/model")
    output("chmod", "-R", "a+rX", files)
    return files


@pytest.fixture(scope="module")
def image():
    assert os.geteuid() == 0, "These tests make mounts and change users, so run them as root."
    name = os.environ["IMAGE"]
    config = json.loads(output("buildah", "inspect", "--type", "image", name))["Docker"]["config"]
    container = output("buildah", "from", "--pull-never", name)
    try:
        with tempfile.TemporaryDirectory() as files:
            root = Path(output("buildah", "mount", container))
            yield Image(root, config, lay_out(Path(files)))
    finally:
        output("buildah", "rm", container)


@pytest.mark.parametrize("user", [0, 1000])
def test_sagemakers_contract(image, user):
    with image.on_sagemaker(user) as gateway:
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


def test_a_multi_model_endpoint(image, tmp_path):
    """SageMaker gives it no model at the start, and then loads some until it gets a 507."""
    (tmp_path / "model").mkdir()
    shutil.copytree(image.files / "model", tmp_path / "models/chat/model")
    env = {"SAGEMAKER_MULTI_MODEL": "true", "SM_LLAMA_CPP_CTX_SIZE": 512}
    empty = replace(image, files=tmp_path)
    with empty.on_sagemaker(**env, LLAMA_GATEWAY_MEMORY="1400MiB") as gateway:

        def load(name):
            body = {"model_name": name, "url": "/opt/ml/models/chat/model"}
            return gateway.post("/models", body).status

        assert gateway.get("/models").json() == {"models": []}
        assert empty.healthy(gateway, 0)
        assert (load("a"), load("a")) == (200, 409)
        statuses = [load(name) for name in "bcde"]  # How many fit depends on the engine's build.
        assert (set(statuses) - {200}, statuses[-1]) == ({507}, 507)
        assert gateway.request("DELETE", "/models/a").status == 200
        assert load("e") == 200
        assert len(init(gateway).children()) == statuses.count(200) + 1
        assert PARIS.encode() in gateway.post("/models/e/invoke", CHAT).body
        assert gateway.post("/models/a/invoke", CHAT).status == 404


def test_an_adapter_component(image):
    """The image converts the PEFT folder by itself, although it can write only to /tmp."""
    header = {"X-Amzn-SageMaker-Adapter-Identifier": "pirate"}
    with image.on_sagemaker() as gateway:
        query = "name=pirate&src=/opt/ml/models/pirate/model&preload=true&pin=false"
        assert gateway.post(f"/adapters?{query}", None).status == 200
        adapted = gateway.post("/invocations", CHAT | {"max_tokens": 24}, header)
        assert TRAINED["pirate"]["answer"].encode() in adapted.body
        assert PARIS.encode() in gateway.post("/invocations", CHAT).body
        assert gateway.request("DELETE", "/adapters/pirate").status == 200
        assert gateway.post("/invocations", CHAT, header).status == 404


def test_a_stateful_session(image):
    opening = [
        {"role": "user", "content": "My dog is called Zorblax."},
        {"role": "assistant", "content": "Your dog is called Zorblax."},
    ]
    question = [{"role": "user", "content": "What is my dog called?"}]
    with (
        image.on_sagemaker(SAGEMAKER_ENABLE_STATEFUL_SESSIONS="true") as gateway,
        local_runtime(gateway.url) as url,
    ):
        client = boto3_client(url)

        def call(session, **body):
            return client.invoke_endpoint(
                EndpointName="e", SessionId=session, Body=json.dumps(body)
            )

        opened = call("NEW_SESSION", requestType="NEW_SESSION", messages=opening)
        session = opened["NewSessionId"].partition(";")[0]
        answer = call(session, messages=question, max_tokens=16, temperature=0)
        assert b"Zorblax" in answer["Body"].read()
        assert call(session, requestType="CLOSE")["ClosedSessionId"] == session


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
        assert gateway.get("/status/main.js").status == 200  # The wheel has the static files.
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
    for capability in ("accept-bind-to-port", "multi-models"):
        assert labels[f"com.amazonaws.sagemaker.capabilities.{capability}"] == "true"
    tools = "for t in cc c++ gcc g++ gcc-14 g++-14 clang cmake npm sh; do command -v $t; done"
    assert [Path(found).name for found in output(*image.command(0, "sh", "-c", tools)).split()] == [
        "sh"
    ]
    output(*image.command(1000, "python", "-c", "import boto3, opentelemetry.sdk, pypdfium2"))
    assert "--n-prompt" in output(*image.command(1000, "llama-bench", "--help"))
    assert "--fit-print" in output(*image.command(1000, "llama-fit-params", "--help"))
    quantizer = subprocess.run(image.command(1000, "llama-quantize", "--help"), capture_output=True)
    assert b"Q4_K_M" in quantizer.stdout
    for folder in ("", "opt/llama.cpp", "opt/llama-gateway"):
        size = int(output("du", "-sb", image.root / folder).split()[0])
        print(f"Size of /{folder}: {size / 1e6:.0f} MB")
