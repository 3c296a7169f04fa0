"""/status.json and the page's files, with an engine that waits and fails on cue."""

import json
import re
import time

import pytest

from tests.support.fake_engine import chat, cue_file, gateway_on_fake
from tests.support.gateway import wait_for
from tests.support.real_models import chat_model
from tests.support.streams import finish

CHAT = "/v1/chat/completions"
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fake")


@pytest.fixture(scope="module")
def gateway(folder):
    """It stays loading until the first test lets it go on."""
    config = f"[backends.spare]\nmodel = '{chat_model()}'\nload = 'demand'"
    cue_file(folder, "loading").touch()
    options = {"config": config, "ready": False, "env": {"LLAMA_GATEWAY_QUEUE_SIZE": "1"}}
    with gateway_on_fake(folder, "--api-key", "sesame", **options) as running:
        yield running


@pytest.fixture
def ready(gateway, folder):
    cue_file(folder, "loading").unlink(missing_ok=True)
    gateway.wait_ready()
    return gateway


def status(gateway, query=""):
    return gateway.get(f"/status.json{query}", KEY).json()


def model(gateway, name="main"):
    return next(each for each in status(gateway)["models"] if each["name"] == name)


def send(gateway, name, **cues):
    return gateway.send("POST", CHAT, chat(name, **cues), KEY | {"X-Request-Id": name})


def found(gateway, name):
    return wait_for(lambda: status(gateway, f"?request={name}")["requests"]["found"], name)


def test_the_page_is_served_from_the_first_moment_and_says_that_the_model_loads(gateway):
    wait_for(gateway.ping, "the port")
    assert gateway.get("/status").status == 200
    assert gateway.get("/", {"Accept": "text/html"}).headers["Location"] == "status"
    assert gateway.get("/").status == 503
    assert gateway.get("/status.json").status in (401, 503)
    document = wait_for(lambda: (now := status(gateway)).get("state") and now, "the plan")
    assert (document["state"], model(gateway)["state"]) == ("loading", "loading")
    assert "'main'" in document["summary"]


def test_every_file_that_the_page_names_is_served_without_the_key(ready):
    paths, seen = ["/status"], set()
    for path in paths:
        answer = ready.get(path)
        assert answer.status == 200, path
        assert answer.headers["Content-Security-Policy"].startswith("default-src 'self'")
        names = set(
            re.findall(r'(?:href="status|src="status|from "\.)/(.*?)"', answer.body.decode())
        )
        paths += [f"/status/{name}" for name in names - seen]
        seen |= names
    assert {"main.js", "chart.js", "style.css"} <= seen
    assert ready.get("/status/").headers["Location"] == "../status"
    assert '"route":"/status"' not in ready.log


def test_the_document_needs_the_key_on_both_routes(ready):
    route = {"X-Amzn-SageMaker-Custom-Attributes": "route=/status.json"}
    assert ready.get("/status.json").status == 401
    assert ready.post("/invocations", {}, route).status == 401
    before = status(ready)["requests"]["latest"]
    assert ready.post("/invocations", chat("no"), route | KEY).json()["state"] == "healthy"
    assert not ready.seen("no")
    assert [each["id"] for each in status(ready)["requests"]["latest"]] == [e["id"] for e in before]


def test_it_shows_the_load_and_then_where_each_request_waited(ready, folder):
    gate = str(folder / "gate")
    calls = [send(ready, "reading", gate=gate), send(ready, "writing", gate=gate, at=2, tokens=4)]
    wait_for(lambda: (model(ready)["running"], model(ready)["prefilling"]) == (2, 1), "both")
    calls.append(send(ready, "waiting"))
    wait_for(lambda: model(ready)["waiting"], "the queue")
    held_from = time.monotonic()
    unfinished = status(ready, "?request=w")["in_progress"]
    phases = {each["id"]: each["phase"] for each in unfinished["oldest"]}
    assert phases == {"reading": "prefill", "writing": "decode", "waiting": "queue"}
    writing, waiting = unfinished["found"]
    assert (writing["prompt_tokens"], writing["generated_tokens"]) == (5, 2)
    assert 0 < writing["seconds_without_progress"] < writing["seconds"]
    assert (waiting["backend"], waiting["explanation"][:13]) == ("main", "It has waited")
    assert finish(send(ready, "refused")).status == 429
    document = status(ready)
    assert document["state"] == "overloaded"
    assert document["summary"].startswith("2 of 2 slots are busy, and 1 request has waited")
    wait_for(lambda: status(ready)["history"].get("waiting", [])[-1:] == [1], "a sample")
    assert sum(status(ready)["history"]["generated_tokens"]) > 0  # No answer has ended yet.
    held = time.monotonic() - held_from
    (folder / "gate").touch()
    assert all(finish(call).whole for call in calls)

    for name, phase in (("reading", "prefill"), ("writing", "decode"), ("waiting", "queue")):
        [request] = found(ready, name)
        assert request["phases"][phase] >= held
        assert sum(request["phases"].values()) == pytest.approx(request["seconds"], abs=0.001)
    assert status(ready)["requests"]["failed"][0]["outcome"] == "queue_full"
    assert "secret" not in json.dumps(status(ready))
    assert status(ready)["in_progress"] == {"count": 0, "oldest": []}


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_hangs_up_has_used_a_prompt(ready, stream):
    name = f"leaving-{stream}"
    call = send(ready, name, stream=stream, fault="hang", at=1)
    rows = lambda: status(ready)["in_progress"]["oldest"]  # noqa: E731
    wait_for(lambda: [each["generated_tokens"] for each in rows()] == [1], "a token")
    call.close()
    [row] = found(ready, name)
    assert (row["result"], row["prompt_tokens"], row["generated_tokens"]) == ("cancelled", 5, 1)


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def showing(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"max_tokens": "zebra"}, "'max_tokens' must be a whole number, not […]."),
        (CHAT, {"top_p": 'it\'s a "zebra"'}, "'top_p' must be a number, not […]."),
        (CHAT, {"model": "zebra"}, "There is no model […]. Set 'model' to one of: main"),
        (CHAT, {"messages": []}, 'as in {"messages"'),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "zebra"}}}, "tool"),
        (CHAT, {"grammar": "root ::= zebra"}, "the rule […]"),
        (CHAT, {"guided_regex": "(?P=zebra)"}, "pattern"),
        (CHAT, formatted({"properties": {"zebra": {"type": "zebra"}}}), "[…] is not one of"),
        (CHAT, formatted({"$ref": "#/zebra"}), "'$ref' […] points to nothing"),
        (CHAT, showing({"url": "data:zebra"}), ""),
        (CHAT, {"fake": {"then": 400}}, "Refused on cue."),
        ("/invocations", {"messages": None, "inputs": "a", "parameters": {"zebra": 1}}, "[…]"),
        ("/v1/messages", {"max_tokens": 1, "messages": [{"role": "zebra"}]}, "messages[0]"),
        ("/v1/responses", {"input": [{"type": "zebra"}]}, ""),
    ],
)
def test_a_failure_has_the_callers_message_without_the_callers_text(ready, path, fields, words):
    told = ready.post(path, chat("zebra") | fields, KEY)
    [row] = found(ready, told.headers["X-Request-Id"])
    pattern = ".*".join(map(re.escape, row["message"].split("[…]")))
    assert re.fullmatch(pattern, told.json()["error"]["message"])
    assert words in row["message"] and "zebra" not in json.dumps(row)
    assert row["backend"] == (None if "model" in fields else "main")


def test_a_wrong_path_is_named(ready):
    told = ready.post("/v1/chat/complete", {}, KEY)
    [row] = found(ready, told.headers["X-Request-Id"])
    assert (row["path"], row["message"]) == ("/v1/chat/complete", told.json()["error"]["message"])


def test_a_batch_is_listed_as_its_records(ready):
    headers = KEY | {"Content-Type": "application/jsonlines", "X-Request-Id": "batch"}
    assert ready.post("/invocations", json.dumps(chat("a")) + "\n{}", headers).status == 200
    assert found(ready, "batch/2")[0]["message"]
    results = {each["id"]: each["result"] for each in found(ready, "batch")}
    assert results == {"batch/1": "ok", "batch/2": "invalid"}


def test_the_wait_for_a_model_on_demand_has_its_own_phase(ready, folder):
    assert model(ready, "spare")["state"] == "unloaded"
    cue_file(folder, "loading").touch()
    call = ready.send("POST", CHAT, chat("x") | {"model": "spare"}, KEY | {"X-Request-Id": "cold"})
    wait_for(lambda: model(ready, "spare")["waiting"] == 1, "the request to wait")
    assert model(ready, "spare")["state"] == "loading"
    [row] = status(ready)["in_progress"]["oldest"]
    assert (row["phase"], row["backend"]) == ("load", "spare")
    cue_file(folder, "loading").unlink()
    assert finish(call).whole
    assert found(ready, "cold")[0]["phases"]["load"] > 0


def test_each_models_web_ui_has_a_prefix_that_names_it(ready):
    assert [each["web_ui"] for each in status(ready)["models"]] == ["./", "ui/spare/"]
    assert ready.get("/ui/spare/props", KEY).json()["model_alias"] == "spare"
    assert ready.post(f"/ui/spare{CHAT}", chat("a"), KEY).json()["model"] == "spare"
    assert ready.post(f"/ui/spare{CHAT}", chat("a")).status == 401
    assert ready.get("/ui/spare").headers["Location"] == "./spare/"
    assert "no model 'spar'" in ready.get("/ui/spar/", KEY).json()["error"]["message"]


def test_the_metrics_count_the_same_failures_as_the_page(ready):
    assert finish(send(ready, "doomed", fault="drop")).status == 502
    minute, page = status(ready)["last_minute"], ready.get("/metrics", KEY).body.decode()
    assert minute["failed"] == 1
    assert 'llama_gateway_failures_total{backend="main"} 1.0' in page
    assert 'llama_gateway_failures_total{backend="none"} 0.0' in page


def test_a_crash_shows_while_the_engine_restarts_and_afterwards(ready, folder):
    cue_file(folder, "loading").touch()
    call = send(ready, "crashing", fault="crash", times=1)
    wait_for(lambda: status(ready)["state"] == "restarting", "the restart")
    cue_file(folder, "loading").unlink()
    assert finish(call).whole
    document = status(ready)
    assert (document["state"], model(ready)["restarts"]) == ("degraded", 1)
    assert document["problems"][0].startswith("The model 'main' crashed")
    assert "crashed under it 1 time," in found(ready, "crashing")[0]["explanation"]


def test_it_answers_while_the_gateway_stops(ready, folder):
    call = send(ready, "last", gate=str(folder / "end"))
    wait_for(lambda: ready.seen("last"), "the request")
    ready.process.terminate()
    wait_for(lambda: status(ready)["state"] == "stopping", "the stop")
    assert "finishing 1 request" in status(ready)["summary"]
    (folder / "end").touch()
    assert finish(call).whole
