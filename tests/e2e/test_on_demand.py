"""Three real models in the memory of two: loaded on demand, evicted, and reloaded."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support.gateway import running_gateway, wait_for
from tests.support.real_models import chat_model, split_chat_model
from tests.support.streams import finish

NAMES = ("first", "second", "third")
MIB = 1 << 20
LIMIT, GATEWAYS_PART = 1236 * MIB, 576 * MIB
SMALL = "--ctx-size 1024 --parallel 2"
COUNT = {"prompt": "1, 2, 3,", "max_tokens": 3, "temperature": 0}
COUNTED = " 4,"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The first model is a table, the second a file in the folder, and the third a subfolder."""
    config = tmp_path_factory.mktemp("demand") / "gateway.toml"
    declare_first(config)
    (models := config.with_name("models")).mkdir()
    (models / "second.gguf").symlink_to(chat_model())
    (models / "third").symlink_to(split_chat_model()[0].parent)
    return config


@pytest.fixture(scope="module")
def gateway(config):
    env = {"LLAMA_GATEWAY_CONFIG": str(config), "LLAMA_GATEWAY_MEMORY": f"{LIMIT // MIB}MiB"}
    with running_gateway("--models-dir", config.with_name("models"), SMALL, env=env) as running:
        yield running


def declare_first(config, arguments="", more=""):
    table = f"[backends.first]\nmodel = '{chat_model()}'\nload = 'demand'\n"
    config.write_text(f"{table}arguments = '{SMALL} {arguments}'\n{more}")


def reload(gateway):
    before = gateway.log.count("Reloaded.")
    gateway.process.send_signal(signal.SIGHUP)
    wait_for(lambda: gateway.written_log.count("Reloaded.") > before, "the reload")


def states(gateway):
    return {each["id"]: each["state"] for each in gateway.get("/v1/models").json()["data"]}


def engine_memory(gateway):
    """The resident bytes of each engine that is running."""
    sizes = []
    for child in psutil.Process(gateway.process.pid).children():
        with suppress(psutil.Error):
            if any(word.endswith(".sock") for word in child.cmdline()):
                sizes.append(child.memory_info().rss)
    return sizes


def whole(gateway, name):
    answer = gateway.post("/v1/completions", COUNT | {"model": name}).json()
    assert (answer["model"], answer["choices"][0]["text"]) == (name, COUNTED)


def streamed(gateway, name):
    connection = gateway.send("POST", "/v1/completions", COUNT | {"model": name, "stream": True})
    stream = finish(connection)
    assert stream.whole and {each["model"] for each in stream.records} == {name}
    assert "".join(each["choices"][0]["text"] for each in stream.records) == COUNTED


def batched(gateway, _):
    answers = gateway.post("/invocations", [COUNT | {"model": name} for name in NAMES]).json()
    texts = [(each["model"], each["choices"][0]["text"]) for each in answers]
    assert texts == [(name, COUNTED) for name in NAMES]


def test_listing_or_an_unknown_name_loads_nothing(gateway):
    refusal = gateway.post("/v1/completions", COUNT | {"model": "fourth"})
    assert refusal.status == 404 and ", ".join(NAMES) in refusal.json()["error"]["message"]
    assert (states(gateway), engine_memory(gateway)) == (dict.fromkeys(NAMES, "unloaded"), [])


def test_mixed_traffic_loses_nothing_and_stays_within_the_memory(gateway):
    calls = [(call, name) for call in (whole, streamed) * 3 for name in NAMES] + [(batched, "")]
    samples = []
    with ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(call, gateway, name) for call, name in calls]

        def sample():
            samples.append(engine_memory(gateway))
            assert gateway.ping() == 200
            return all(each.done() for each in answers)

        wait_for(sample, "the answers", 240)
    assert [each.result() for each in answers] == [None] * len(calls)
    assert max(map(len, samples)) == 2
    assert max(map(sum, samples)) <= LIMIT - GATEWAYS_PART
    assert 3 <= gateway.metric("llama_gateway_loads_total") <= len(calls) // 2
    assert gateway.metric("llama_gateway_replays_total") == 0


def test_a_saved_prompt_outlives_a_reload_and_an_unload(gateway, config):
    def cached(question):
        system = "The river runs north of another town. " * 30
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        body = {"model": "first", "messages": messages, "max_tokens": 2}
        return gateway.post("/v1/chat/completions", body).json()["timings"]["cache_n"]

    assert cached("Where?") < 200 < cached("Which river?")
    old = gateway.engine("first")
    declare_first(config, "--batch-size 512", "idle_timeout = 0.2")
    reload(gateway)
    wait_for(lambda: states(gateway)["first"] == "unloaded", "the idle model to be unloaded")
    wait_for(lambda: not old.is_running(), "its old engine to stop")
    assert cached("Is it long?") > 200
