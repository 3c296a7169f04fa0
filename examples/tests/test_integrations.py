"""The examples with the real third-party packages. `make test-integrations` installs those."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.e2e.test_reassembly import TEMPLATE
from tests.support.gateway import COMMAND, clean_environ, free_port, running_gateway
from tests.support.real_models import chat_model
from tests.support.sagemaker import DUMMY_AWS, local_runtime

EXAMPLES = Path(__file__).parents[1]
PYTHON = EXAMPLES.parent / ".venv/integrations/bin/python"
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}
OFFLINE |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OPENAI_BASE_URL": "http://127.0.0.1:1"}
PARIS = "The capital of France is Paris."


def python(*arguments, cwd=EXAMPLES):
    env = clean_environ(**DUMMY_AWS, **OFFLINE)
    return subprocess.run([PYTHON, *arguments], cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def gateway():
    with running_gateway(chat_model(), "--threads", "1") as gateway:
        yield gateway


@pytest.mark.parametrize("script", ["litellm_chat.py", "langchain_chat.py"])
def test_a_client_library_chats_and_streams(gateway, script):
    with local_runtime(gateway.url, "--scramble-parts") as url:
        result = python(f"sagemaker/{script}", "any", url)
    assert result.returncode == 0, result.stderr
    whole, streamed = filter(None, result.stdout.splitlines())
    assert whole.startswith(PARIS)
    assert streamed == whole


def test_an_agent_calls_a_tool_and_then_gives_a_typed_result():
    # Where a template allows reasoning, this small model reasons until it runs out of tokens.
    template = TEMPLATE.replace("<think>{{ message.reasoning_content }}</think>", "")
    arguments = ("--threads", 1, "--ctx-size", 1024, "--parallel", 1, "--chat-template", template)
    with running_gateway(chat_model(), *arguments) as gateway:
        result = python("tests/agent_loop.py", gateway.url)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == ["Paris 2 Report"] * 2


@pytest.mark.parametrize("name", ["runtime.yaml", "service.yaml"])
def test_a_manifest_fits_kserves_schema(name):
    result = python("tests/kserve_schema.py", f"kserve/{name}")
    assert result.returncode == 0, result.stderr


def test_the_schema_check_notices_a_misspelling(tmp_path):
    manifest = (EXAMPLES / "kserve/service.yaml").read_text()
    (tmp_path / "bad.yaml").write_text(manifest.replace("serverAddress", "address"))
    assert "address is no field" in python("tests/kserve_schema.py", tmp_path / "bad.yaml").stderr


def test_kserves_downloader_takes_the_examples_uri(tmp_path):
    manifest = yaml.safe_load((EXAMPLES / "kserve/service.yaml").read_text())
    uri = manifest["spec"]["predictor"]["model"]["storageUri"]
    download = (
        "import sys, huggingface_hub, kserve_storage;"
        "huggingface_hub.snapshot_download = lambda repo_id, **_: print(repo_id);"
        "kserve_storage.Storage.download(*sys.argv[1:])"
    )
    result = python("-c", download, uri, tmp_path)
    assert (result.returncode, result.stdout.split()) == (0, [uri.removeprefix("hf://")])
    assert "Invalid Hugging Face URI" in python("-c", download, f"{uri}/a.gguf", tmp_path).stderr


def test_sigterm_passes_the_shell_in_which_flyte_starts_the_gateway(tmp_path):
    result = python("-c", "from app import app; print(*app.args)", cwd=EXAMPLES / "flyte")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights.gguf").symlink_to(chat_model())
    (tmp_path / "llama-cpp-fserve").symlink_to(COMMAND)
    line = result.stdout.replace("/tmp/flyte", str(tmp_path)).replace("0.0.0.0", "127.0.0.1")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with running_gateway(command=["/bin/sh", "-c", line.strip()], env=env) as gateway:
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
        assert "Stopping." in gateway.log


SPECULATIVE = {
    "draft_model_path": "s3://your-bucket/models/draft",
    "extra_args": "--draft-max 16 --draft-min 1 --gpu-layers-draft 99",
}


@pytest.mark.parametrize("changes", [{}, SPECULATIVE], ids=["example", "speculative"])
def test_the_command_that_flytes_plugin_generates(changes, tmp_path):
    port = free_port()
    clone = f"app.clone_with('test', **{changes | {'port': port}})"
    result = python("-c", f"from app import app; print(*{clone}.args)", cwd=EXAMPLES / "flyte")
    assert result.returncode == 0, result.stderr
    for folder in ("model", "draft-model"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "weights.gguf").symlink_to(chat_model())
    line = result.stdout.replace("/tmp/flyte", str(tmp_path)).replace("0.0.0.0", "127.0.0.1")
    program, *arguments = shlex.split(line)
    (tmp_path / program).symlink_to(COMMAND)  # as in the image

    env = {"SAGEMAKER_BIND_TO_PORT": ""}
    with running_gateway(*arguments, command=[tmp_path / program], env=env, ready=False) as gateway:
        gateway.port = port
        gateway.wait_ready()
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"messages": messages, "max_tokens": 8, "temperature": 0}
        answer = gateway.post("/v1/chat/completions", body).json()
    assert answer["model"] == "chat"
    assert answer["choices"][0]["message"]["content"].startswith(PARIS)
    assert (answer["timings"].get("draft_n", 0) > 0) == (changes is SPECULATIVE)
