"""Loads that wait for memory while other things happen, with room for two fake engines."""

import re
import signal

import pytest

from tests.support.fake_engine import chat, gateway_on_fake
from tests.support.gateway import wait_for
from tests.support.real_models import chat_model
from tests.support.streams import finish

CHAT = "/v1/chat/completions"


def table(name, context=1024, load="demand"):
    arguments = f"--ctx-size {context} --parallel 1 --cache-ram 0 --threads 1"
    return f"[backends.{name}]\nmodel='{chat_model()}'\nload='{load}'\narguments='{arguments}'\n"


TABLES = table("a") + table("b") + table("c") + table("large", 12288)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("room"), {"LLAMA_GATEWAY_MEMORY": "1176MiB"}
    with gateway_on_fake(folder, model=False, env=env, config=TABLES) as running:
        running.folder = folder
        yield running


def states(gateway):
    return {each["id"]: each["state"] for each in gateway.get("/v1/models").json()["data"]}


def keep_busy(gateway, model, gate):
    connection = gateway.send("POST", CHAT, chat(str(gate), gate=str(gate)) | {"model": model})
    wait_for(lambda: gateway.seen(str(gate)), f"{model} to be busy")
    return connection


def test_nobody_waits_for_a_long_answer_while_another_model_is_idle(gateway, tmp_path):
    busy = [keep_busy(gateway, name, tmp_path / name) for name in "ab"]
    waiting = gateway.send("POST", CHAT, chat("waiting") | {"model": "c"})
    slow = wait_for(lambda: re.search("Unloading '(.)'", gateway.written_log), "a turn to end")[1]
    (tmp_path / {"a": "b", "b": "a"}[slow]).touch()
    try:
        wait_for(lambda: gateway.seen("waiting"), "the idle model to make room")
    finally:
        (tmp_path / slow).touch()
    assert all(finish(each).whole for each in (*busy, waiting))


def test_a_load_whose_room_went_to_a_reload_holds_up_nobody(gateway, tmp_path):
    """The reload waits for room first, and the large model is planned while it does."""
    busy = [keep_busy(gateway, name, tmp_path / name) for name in "ab"]
    (gateway.folder / "gateway.toml").write_text(TABLES + table("stays", load="start"))
    before = gateway.log.count("Unloading")
    gateway.process.send_signal(signal.SIGHUP)
    wait_for(lambda: gateway.written_log.count("Unloading") > before, "the reload to wait for room")
    large = gateway.send("POST", CHAT, chat("large") | {"model": "large"})
    wait_for(lambda: states(gateway)["large"] == "loading", "the large model to wait too")
    for name in "ab":
        (tmp_path / name).touch()
    assert all(finish(each).whole for each in busy)
    wait_for(lambda: states(gateway)["large"] == "failed", "the large model to be refused")
    assert large.getresponse().status == 507
    large.close()
    assert gateway.post(CHAT, chat("small") | {"model": "c"}).status == 200
