"""The real engine while its files change, its folder is cleaned, and it crashes or sleeps."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

from tests.support.gateway import running_gateway, wait_for
from tests.support.random_models import sliding_window_model
from tests.support.real_models import chat_model

SMALL = ("--ctx-size", 256, "--parallel", 1, "--threads", 1, "--no-warmup")
COUNT = {"prompt": "1, 2, 3, 4,", "n_predict": 4, "temperature": 0, "cache_prompt": False}
COUNTED = " 5,"


def count(gateway):
    return gateway.post("/completion", COUNT).json()["content"]


def write_noisy_adapter(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    random = np.random.default_rng(0)
    for name, shape in (("lora_a", (8, 1536)), ("lora_b", (576, 8))):
        values = random.normal(size=shape).astype(np.float32)
        writer.add_tensor(f"blk.1.ffn_down.weight.{name}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    file = shutil.copyfile(sliding_window_model(), tmp_path_factory.mktemp("m") / "served.gguf")
    env = {"LLAMA_GATEWAY_MAX_RESTARTS": "0"}
    with running_gateway(file, *SMALL, "--sleep-idle-seconds", 1, env=env) as running:
        running.file = file
        yield running


def test_the_engines_series_are_its_own_even_after_it_falls_asleep(gateway):
    count(gateway)
    wait_for(lambda: gateway.get("/props").json()["is_sleeping"], "the engine to sleep")
    assert gateway.metric("llamacpp:predicted_tokens_seconds") > 0
    assert gateway.metric("llamacpp:predicted_tokens_seconds") == 0
    assert gateway.metric("llamacpp:tokens_predicted_total") == COUNT["n_predict"]
    assert gateway.metric("llamacpp:n_tokens_max") == gateway.metric("llamacpp:n_tokens_max_total")
    page = gateway.get("/metrics")
    assert b"\nllamacpp:n_tokens_max " in page.body
    assert int(page.headers["Process-Start-Time-Unix"]) > 0
    assert gateway.get("/props").json()["is_sleeping"]


def test_a_cleaned_folder_is_made_again(gateway):
    socket = Path(next(word for word in gateway.engine().cmdline() if word.endswith(".sock")))
    shutil.rmtree(socket.parent)
    wait_for(socket.exists, "a new socket")
    assert gateway.post("/completion", COUNT).status == 200


def test_a_model_that_is_copied_over_the_served_one_takes_its_place(gateway):
    assert not count(gateway).startswith(COUNTED)
    shutil.copyfile(chat_model(), gateway.file)
    gateway.wait_log(f"{gateway.file} has changed")
    assert count(gateway).startswith(COUNTED)


def test_adapter_scales_reach_every_replica_and_survive_a_crash(tmp_path):
    adapter, env = write_noisy_adapter(tmp_path / "noise.gguf"), {"LLAMA_GATEWAY_REPLICAS": "2"}
    with running_gateway(chat_model(), *SMALL, "--lora", adapter, env=env) as gateway:
        assert not count(gateway).startswith(COUNTED)
        assert gateway.post("/lora-adapters", [{"id": 0, "scale": 0}]).status == 200
        assert [count(gateway).startswith(COUNTED) for _ in range(2)] == [True, True]
        for number, engine in enumerate(psutil.Process(gateway.process.pid).children(), 1):
            engine.kill()  # One of the two then answers from the other replica.
            wait_for(lambda n=number: gateway.metric("llama_gateway_restarts_total") == n, "it")
            assert gateway.get("/lora-adapters").json()[0]["scale"] == 0
        assert count(gateway).startswith(COUNTED)
