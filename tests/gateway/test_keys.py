"""Callers with different keys, on one gateway whose engines are fakes."""

import json
import signal

import pytest

from tests.support.fake_engine import chat, gateway_on_fake
from tests.support.gateway import wait_for
from tests.support.real_models import chat_model
from tests.support.streams import finish

CHAT = "/v1/chat/completions"
LIMITS = {
    "free": "",
    "single": "max_concurrent = 1",
    "slow": "tokens_per_minute = 2",
    "pair": "max_concurrent = 2",
    "leaver": "tokens_per_minute = 100",
    "narrow": "models = ['Other', 'mian']",
    "leaving": "",
}
FREE, SINGLE, SLOW, PAIR, LEAVER, NARROW, LEAVING, ADMIN = (
    {"Authorization": f"bearer {name}-secret"} for name in (*LIMITS, "admin")
)
CONFIG = "".join(f"[keys.{k}]\nkey_file = '{k}.key'\n{limit}\n" for k, limit in LIMITS.items())


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in LIMITS:
        (folder / f"{name}.key").write_text(f"{name}-secret")
    other = f"[backends.other]\nmodel = '{chat_model()}'\narguments = '-c 512'\n"
    env = {"LLAMA_GATEWAY_ADMIN_KEY": "admin-secret", "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "1"}
    with gateway_on_fake(folder, "-c", 512, env=env, config=other + CONFIG) as running:
        running.config = folder / "gateway.toml"
        yield running


def code(answer):
    return answer.status, answer.json()["error"]["code"]


def test_a_key_at_its_limit_is_refused_and_leaves_a_slot_for_others(gateway, tmp_path):
    records = [chat("record", gate=str(tmp_path / "gate"))] * 3
    batch = gateway.send("POST", "/invocations", records, SINGLE)
    wait_for(lambda: gateway.seen("record"), "the batch to begin")
    refusal = gateway.post(CHAT, chat("second"), SINGLE)
    assert code(refusal) == (429, "concurrency_limit_exceeded")
    assert refusal.headers["Retry-After"] == refusal.headers["x-ratelimit-limit-requests"] == "1"
    assert refusal.headers["x-ratelimit-remaining-requests"] == "0"
    assert gateway.post(CHAT, chat("another's"), FREE).status == 200
    assert len(gateway.seen("record")) == 1
    assert gateway.get("/status.json", FREE).json()["state"] == "healthy"
    views = (gateway.get("/status.json", key).json() for key in (SINGLE, ADMIN, FREE))
    assert [len(each["in_progress"]["oldest"]) for each in views] == [1, 1, 0]
    (tmp_path / "gate").touch()
    assert ["choices" in each for each in json.load(batch.getresponse())] == [True] * 3
    assert finish(gateway.send("POST", CHAT, chat("third"), SINGLE)).status == 200


def test_a_key_past_its_rate_is_told_when_to_return(gateway):
    first = gateway.post(CHAT, chat("first"), SLOW)
    assert (first.status, first.headers["x-ratelimit-remaining-tokens"]) == (200, "2")
    refusal = gateway.post(CHAT, chat("refused"), SLOW)
    assert code(refusal) == (429, "rate_limit_exceeded")
    assert int(refusal.headers["Retry-After"]) > 1
    page = gateway.get("/metrics", ADMIN).body.decode()
    assert 'key_requests_total{key="slow",outcome="rate_limit_exceeded"} 1.0' in page
    assert 'key_inference_duration_seconds_count{key="slow"} 1.0' in page


def test_each_choice_takes_one_of_a_keys_slots(gateway, tmp_path):
    refusal = gateway.post(CHAT, chat("three") | {"n": 3}, PAIR)
    assert refusal.status == 400 and b"max_concurrent of 2" in refusal.body
    both = gateway.send("POST", CHAT, chat("both", gate=str(tmp_path / "gate")) | {"n": 2}, PAIR)
    wait_for(lambda: gateway.seen("both"), "the choices to begin")
    waiting = gateway.send("POST", CHAT, chat("one more") | {"model": "other"}, PAIR)
    assert gateway.post(CHAT, chat("passes") | {"model": "other"}, FREE).status == 200
    assert not gateway.seen("one more")
    (tmp_path / "gate").touch()
    assert [finish(each).status for each in (both, waiting)] == [200, 200]


def test_a_prompt_counts_while_it_runs_and_after_its_caller_has_left(gateway, tmp_path):
    name = "long " * 200
    leaving = gateway.send("POST", CHAT, chat(name, gate=str(tmp_path / "never")), LEAVER)
    wait_for(lambda: gateway.seen(name), "the request to begin")
    assert code(gateway.post(CHAT, chat("a"), LEAVER)) == (429, "rate_limit_exceeded")
    leaving.close()
    cancelled = b'key="leaver",outcome="cancelled"'
    wait_for(lambda: cancelled in gateway.get("/metrics", LEAVER).body, "it to end")
    assert code(gateway.post(CHAT, chat("a"), LEAVER)) == (429, "rate_limit_exceeded")


def test_a_named_key_sees_no_other_keys_series(gateway):
    gateway.post(CHAT, chat("a"), FREE)
    pages = [gateway.get("/metrics", key).body for key in (FREE, ADMIN, SINGLE)]
    assert [b'key="free"' in page for page in pages] == [True, True, False]


def test_a_misspelt_model_of_a_key_is_logged(gateway):
    gateway.wait_log("[keys.narrow] has 'mian', which names no model")
    assert "'Other', which" not in gateway.log


def test_a_key_reaches_and_sees_only_its_models(gateway):
    assert gateway.post(CHAT, chat("a") | {"model": "other"}, NARROW).json()["model"] == "other"
    refusals = [gateway.post(CHAT, chat("a") | {"model": name}, NARROW) for name in ("main", "")]
    for refusal in (*refusals, gateway.get("/props", NARROW)):
        assert refusal.status == 404 and b"one of: other." in refusal.body
    assert [each["id"] for each in gateway.get("/v1/models", NARROW).json()["data"]] == ["other"]
    assert [it["name"] for it in gateway.get("/status.json", NARROW).json()["models"]] == ["other"]


def test_the_status_lists_a_keys_own_requests_and_all_for_the_admin(gateway):
    def found(key):
        return gateway.get("/status.json?request=private", key).json()["requests"]["found"]

    gateway.post(CHAT, chat("a"), FREE | {"X-Request-Id": "private"})
    assert [len(found(key)) for key in (FREE, ADMIN)] == [1, 1]
    routed = SINGLE | {"X-Amzn-SageMaker-Custom-Attributes": "route=/status.json"}
    assert not found(SINGLE) and b"private" not in gateway.post("/invocations", {}, routed).body


def test_a_session_is_its_keys_alone_and_a_failed_reload_still_revokes(gateway, tmp_path):
    opened = gateway.post("/invocations", {"requestType": "NEW_SESSION"}, FREE).json()
    session = {"X-Amzn-SageMaker-Session-Id": opened["session_id"]}
    for body in (chat("a"), {"requestType": "CLOSE"}):
        assert code(gateway.post("/invocations", body, LEAVING | session))[1] == "session_not_found"
    records = [chat("revoked", gate=str(tmp_path / "gate"))] * 5
    batch = gateway.send("POST", "/invocations", records, LEAVING)
    wait_for(lambda: gateway.seen("revoked"), "the batch to begin")
    gateway.config.write_text("[backends\n" + CONFIG.partition("[keys.leaving]")[0])
    gateway.process.send_signal(signal.SIGHUP)
    gateway.wait_log("not valid TOML")
    assert gateway.post(CHAT, chat("a"), LEAVING).status == 401
    (tmp_path / "gate").touch()
    first, *_, last = json.load(batch.getresponse())
    assert "choices" in first and last["error"]["code"] == "invalid_api_key"
    assert gateway.post(CHAT, chat("a"), FREE | session).status == 200
