"""A multi-model endpoint: real boto3, through `sagemaker local`, to real engines."""

import json
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.gateway import COMMAND, running_gateway
from tests.support.real_models import chat_model, embedding_model
from tests.support.sagemaker import boto3_client, local_runtime

QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}


@pytest.fixture
def prefix(tmp_path):
    for name in ("a", "team/b", "c"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "chat.gguf").symlink_to(chat_model())
    with tarfile.open(tmp_path / "vectors.tar.gz", "w:gz", compresslevel=0) as archive:
        archive.add(embedding_model(), "model.gguf")
    return tmp_path


def test_models_are_loaded_when_called_and_evicted_when_memory_is_short(prefix):
    (prefix / "gateway.toml").write_text("[backends.main]\nmax_tokens = 3")
    env = {
        "LLAMA_GATEWAY_CONFIG": str(prefix / "gateway.toml"),
        "SAGEMAKER_MULTI_MODEL": "true",
        "LLAMA_GATEWAY_ADAPTER_DIR": str(prefix),
        "LLAMA_GATEWAY_MEMORY": "1240MiB",  # This holds two of them, by either engine's estimate.
        "SM_LLAMA_CPP_CTX_SIZE": "512",
        "SM_LLAMA_CPP_THREADS": "1",
    }
    with running_gateway(env=env) as gateway:

        def loaded():
            urls = [each["modelUrl"] for each in gateway.get("/models").json()["models"]]
            assert len(psutil.Process(gateway.process.pid).children()) == len(urls)
            return sorted(url.removeprefix(f"{prefix}/") for url in urls)

        with local_runtime(gateway.url, "--models", prefix) as url:
            client = boto3_client(url)

            def ask(model, body=CHAT):
                call = {"EndpointName": "e", "TargetModel": model, "Body": json.dumps(body)}
                return json.load(client.invoke_endpoint(**call)["Body"])

            assert loaded() == []
            with ThreadPoolExecutor() as pool:
                for answer in pool.map(ask, ["a", "team/b", "a"]):
                    assert answer["choices"][0]["message"]["content"] == "The capital of"
            assert loaded() == ["a", "team/b"]

            (prefix / "gateway.toml").write_text("[backends.main]\nmax_tokens = 2")
            gateway.process.send_signal(signal.SIGHUP)
            gateway.wait_log("Reloaded.")
            assert ask("a")["choices"][0]["message"]["content"] == "The capital"

            command = [COMMAND, "sagemaker", "invoke", "e", QUESTION, "--endpoint-url", url]
            options = ["--target-model", "a", "--max-tokens", "2"]
            assert subprocess.check_output([*command, *options], text=True).strip()
            ask("c")
            assert loaded() == ["a", "c"]
            assert gateway.metric("llama_gateway_requests_total", status="507") == 1
            assert len(ask("vectors.tar.gz", {"input": "Hi"})["data"][0]["embedding"]) == 384
        assert loaded() == []
    assert not list(prefix.glob(".*"))
