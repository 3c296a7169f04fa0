"""SIGHUP and keys, on one gateway whose engines are fakes."""

import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_gateway.errors import GatewayError
from llama_gateway.http.keys import check_local
from tests.support.fake_engine import chat, cue_file, gateway_on_fake
from tests.support.gateway import COMMAND, Gateway, clean_environ, free_port, wait_for
from tests.support.real_models import chat_model
from tests.support.streams import finish

CHAT = "/v1/chat/completions"
KEYS = '[keys.team]\nkey_file = "team.key"\n'
TEAM, ADMIN = {"X-Api-Key": "team-secret"}, {"Authorization": "Bearer admin-secret"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    (folder / "models").mkdir()
    (folder / "team.key").write_text("team-secret\n")
    return folder


@pytest.fixture(scope="module")
def gateway(folder):
    env = {"LLAMA_GATEWAY_ADMIN_KEY": "admin-secret", "LLAMA_GATEWAY_MEMORY": "2GiB"}
    arguments = ("--models-dir", folder / "models", "--alias", "first", "--cache-ram", 0)
    with gateway_on_fake(folder, *arguments, "-c", 512, env=env, config=KEYS) as running:
        yield running


def reload(gateway, folder, config=""):
    """Returns whether the reload succeeded."""
    before = gateway.log
    (folder / "gateway.toml").write_text(KEYS + config)
    gateway.process.send_signal(signal.SIGHUP)

    def outcome():
        assert gateway.ping() == 200
        news = gateway.log[len(before) :]
        return ("Reloaded." in news or "The reload failed" in news) and news

    return "Reloaded." in wait_for(outcome, "the reload")


def ask(gateway, model="", key=TEAM):
    answer = gateway.post(CHAT, chat("any") | {"model": model}, key)
    return answer.json().get("model") or (answer.status, answer.json()["error"]["code"])


def states(gateway):
    return {each["id"]: each["state"] for each in gateway.get("/v1/models", TEAM).json()["data"]}


def test_a_named_key_is_required_logged_and_counted(gateway):
    assert ask(gateway, key={}) == (401, "invalid_api_key")
    assert [gateway.get(path).status for path in ("/v1/models", "/slots", "/")] == [401] * 3
    assert ask(gateway) == ask(gateway, key=ADMIN) == "first"
    page = gateway.get("/metrics", TEAM).body.decode()
    assert 'key_tokens_total{backend="main",key="team",kind="generation"} 3.0' in page
    log = gateway.log
    assert '"key":"team"' in log and '"key":"admin"' in log
    assert "-secret" not in page + log


@pytest.mark.parametrize(
    ("path", "route"),
    [
        *((path, "") for path in ("/props", "//x/../lora-adapters/", "/slots/0", "/adapters")),
        *((path, "") for path in ("/tools", "/models/load", "/a/route/of/a/later/engine")),
        ("/invocations", "/props"),
    ],
)
def test_only_the_admin_key_changes_state(gateway, path, route):
    headers = {"X-Amzn-SageMaker-Custom-Attributes": f"route={route}"}
    assert gateway.post(path, {}, headers).status == 401
    assert gateway.post(path, {}, headers | TEAM).status == 403
    assert gateway.post("/props", {}, ADMIN).status == 200


def test_no_invocation_changes_state_whatever_its_key(gateway):
    record, routed = {"url": "/props", "body": {}}, "route=/lora-adapters"
    assert gateway.post("/invocations", record, ADMIN).json()["response"]["status_code"] == 403
    headers = ADMIN | {"X-Amzn-SageMaker-Custom-Attributes": routed}
    assert gateway.post("/invocations", [], headers).json()["error"]["code"] == "route_not_allowed"
    assert gateway.request("DELETE", "/adapters/any", None, TEAM).status == 403
    assert gateway.request("DELETE", "/v1/stream", None, TEAM).status == 207  # The engine got it.


def test_keys_defaults_and_the_folder_change_without_a_restart(gateway, folder):
    engine = gateway.engine()
    (folder / "team.key").write_text("new-secret")
    (folder / "models" / "added.gguf").symlink_to(chat_model())
    assert reload(gateway, folder, '[backends.main]\naliases = ["nick"]')
    assert ask(gateway) == (401, "invalid_api_key")
    assert ask(gateway, "added", {"X-Api-Key": "new-secret"}) == "added"
    added = gateway.engine("added")
    unnamed = {"input": "a"}
    refusal = gateway.post("/v1/embeddings", unnamed, {"X-Api-Key": "new-secret"})
    assert refusal.json()["error"]["message"].endswith("name that one in 'model': added.")

    (folder / "team.key").write_text("team-secret")
    (folder / "models" / "added.gguf").unlink()
    assert reload(gateway, folder)
    wait_for(lambda: not added.is_running(), "the removed model to stop")
    assert (states(gateway), gateway.engine()) == ({"first": "ready"}, engine)


def test_a_bad_file_or_engine_changes_nothing(gateway, folder):
    engine = gateway.engine()
    cue_file(folder, "broken", "bad").write_text("unknown architecture")
    assert not reload(gateway, folder, "[backends.main")
    assert not reload(gateway, folder, '[backends.main]\narguments = "--alias bad"')
    assert "not valid TOML" in gateway.log and "unknown architecture" in gateway.log
    assert (ask(gateway), gateway.engine()) == ("first", engine)


def test_a_broken_or_oversized_model_harms_no_other(gateway, folder):
    cue_file(folder, "broken", "crashes").write_text("the weights are gone")
    table = f"[backends.%s]\nmodel = '{chat_model()}'\nload = 'demand'\narguments = '-c %d'\n"
    assert reload(gateway, folder, table % ("crashes", 512) + table % ("huge", 500_000))
    assert ask(gateway, "crashes") == ask(gateway, "crashes") == (500, "model_failed")
    assert ask(gateway, "huge") == (507, "model_too_large")
    assert states(gateway) == {"first": "ready", "crashes": "failed", "huge": "failed"}
    assert (ask(gateway), gateway.ping()) == ("first", 200)


def test_models_that_load_during_a_reload_are_kept_or_removed_as_it_says(gateway, folder):
    table = f"[backends.%s]\nmodel = '{chat_model()}'\narguments = '-c 512 -cram 0 -a %s'\n"
    names = ["kept", "removed"]
    kept, removed = (table % (name, name) + "load = 'demand'\n" for name in names)
    assert reload(gateway, folder, kept + removed)
    (loading := cue_file(folder, "loading", "slow")).touch()
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(reload, gateway, folder, kept + table % ("slow", "slow"))
        wait_for(lambda: b'"slow"' in gateway.get("/metrics", TEAM).body, "the engine to start")
        answers = [ask(gateway, name) for name in names]
        loading.unlink()
        assert (answers, reloading.result()) == (names, True)
    assert states(gateway) == {"first": "ready", "kept": "ready", "slow": "ready"}


def test_a_stream_ends_on_the_old_engine_while_the_new_one_serves(gateway, folder, tmp_path):
    old, body = gateway.engine(), chat("long", stream=True, gate=str(tmp_path / "gate"), at=1)
    connection = gateway.send("POST", CHAT, body, TEAM)
    response = connection.getresponse()
    assert reload(gateway, folder, '[backends.main]\narguments = "--alias second -np 1"')
    assert (ask(gateway), old.is_running()) == ("second", True)
    (tmp_path / "gate").touch()
    assert finish(connection, response).whole
    wait_for(lambda: not old.is_running(), "the old engine to stop")


def test_busy_engines_take_turns_on_the_cores(gateway, folder, tmp_path):
    table = f"[backends.%s]\nmodel = '{chat_model()}'\nload = 'demand'\n"
    table += "arguments = '-c 512 --cache-ram 0 --threads 999'\n"
    assert reload(gateway, folder, table % "left" + table % "right")
    assert [ask(gateway, name) for name in ("left", "right")] == ["left", "right"]
    engines, body = [gateway.engine("left"), gateway.engine("right")], chat("busy")
    body["fake"]["gate"] = str(tmp_path / "gate")
    busy = [gateway.send("POST", CHAT, body | {"model": name}, TEAM) for name in ("left", "right")]
    for turn in ([True, False], [False, True]):
        wait_for(lambda t=turn: [e.status() == "stopped" for e in engines] == t, "a turn")
    (tmp_path / "gate").touch()
    assert all(finish(each).whole for each in busy)
    wait_for(lambda: all(each.status() != "stopped" for each in engines), "both to go on")


def test_requests_wait_where_both_engines_do_not_fit(gateway, folder):
    old, loading = gateway.engine(), cue_file(folder, "loading", "large")
    loading.touch()
    with ThreadPoolExecutor() as pool:
        config = '[backends.main]\narguments = "--alias large -c 50000"'
        reloading = pool.submit(reload, gateway, folder, config)
        wait_for(lambda: not old.is_running() or reloading.done(), "the old engine to make way")
        asking = pool.submit(ask, gateway)
        waiting = b'queue_depth{backend="main"} 1'
        wait_for(lambda: waiting in gateway.get("/metrics", TEAM).body, "the request to wait")
        loading.unlink()
        assert (reloading.result(), asking.result()) == (True, "large")


def test_on_a_terminal_sighup_reloads_until_that_is_closed(tmp_path):
    """The gateway has no model at all: its one backend is a URL that is never called."""
    port, (master, slave) = free_port(), pty.openpty()
    config, log = tmp_path / "gateway.toml", tmp_path / "log"
    config.write_text(f"[backends.speech]\nurl = 'http://127.0.0.1:{port}'\nroutes = ['/say']")
    with log.open("w") as output:
        process = subprocess.Popen(
            ["setsid", "--ctty", COMMAND, "serve", "--host", "127.0.0.1", "--port", str(port)],
            env=clean_environ(LLAMA_GATEWAY_CONFIG=str(config)),
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # Tests may be nohup.
            stdin=slave,
            stdout=output,
            stderr=output,
        )
    try:
        gateway = Gateway(process, port, log)
        gateway.wait_ready()
        process.send_signal(signal.SIGHUP)
        gateway.wait_log("Reloaded.")
        os.close(master)
        assert process.wait(60) == 0 and "Stopping." in gateway.log
    finally:
        os.close(slave)
        process.kill()


def test_the_reload_route_takes_the_admin_key(gateway, folder):
    assert [gateway.post("/reload", {}, key).status for key in ({}, TEAM)] == [401, 403]
    assert gateway.post("/reload", {}, ADMIN | {"X-Forwarded-For": "elsewhere"}).status == 200
    (folder / "team.key").write_text("admin-secret")
    assert "holds the admin key" in gateway.post("/reload", {}, ADMIN).json()["error"]["message"]
    (folder / "team.key").write_text("rotated")
    assert gateway.post("/reload", {}, ADMIN).json() == {"changes": {"key team": "updated"}}


@pytest.mark.parametrize("peer", ["192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1", None])
def test_a_caller_on_another_machine_is_not_local(peer):
    check_local("::ffff:127.0.0.1", {})
    with pytest.raises(GatewayError, match="LLAMA_GATEWAY_ADMIN_KEY"):
        check_local(peer, {})
