"""SageMaker's /models contract, with fake engines."""

import json
from urllib.parse import quote

import psutil
import pytest

from llama_gateway.sagemaker.multi_model import list_models
from tests.support.fake_engine import chat, cue_file, gateway_on_fake
from tests.support.gateway import wait_for
from tests.support.real_models import chat_model

ADMIN = {"Authorization": "Bearer admin"}
ODD = 'team/é "x" 100%'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    for name in ("chat", "empty"):
        (folder / "models" / name).mkdir(parents=True)
    (folder / "models/chat/chat.gguf").symlink_to(chat_model())
    (folder / "models/outside").symlink_to(chat_model().parent)
    return folder


def endpoint(folder, **env):
    env |= {"SAGEMAKER_MULTI_MODEL": "true", "LLAMA_GATEWAY_ADMIN_KEY": "admin"}
    env |= {"LLAMA_GATEWAY_ADAPTER_DIR": str(folder / "models"), "LLAMA_GATEWAY_MAX_RESTARTS": "0"}
    return gateway_on_fake(folder, "--ctx-size", 512, model=False, env=env)


@pytest.fixture(scope="module")
def gateway(folder):
    with endpoint(folder) as gateway:
        yield gateway


def loading(gateway, folder, name):
    body = {"model_name": name, "url": str(folder / "models/chat")}
    return gateway.send("POST", "/models", body, ADMIN)


def status(connection):
    try:
        return connection.getresponse().status
    finally:
        connection.close()


def engines(gateway):
    return psutil.Process(gateway.process.pid).children()


def test_a_models_life(gateway, folder):
    path, url = f"/models/{quote(ODD, safe='')}", str(folder / "models/chat")
    both = [loading(gateway, folder, ODD) for _ in range(2)]
    assert sorted(map(status, both)) == [200, 409]
    described = {"modelName": ODD, "modelUrl": url}
    assert gateway.get("/models").json() == {"models": [described]}
    assert gateway.get(path).json() == described
    assert "512" in engines(gateway)[0].cmdline()

    target = {"X-Amzn-SageMaker-Target-Model": "team/a b.tar.gz"}
    answer = gateway.post(f"{path}/invoke", chat("hosted") | {"model": "another"}, target)
    gateway.wait_log('"target_model":"team/a%20b.tar.gz"')
    assert answer.json()["model"] == "model-1"
    assert answer.headers["X-Amzn-SageMaker-Custom-Attributes"].startswith("request_id=")
    assert gateway.post(f"{path}/invoke", {"input": "a"}).status == 400
    assert gateway.metric("llama_gateway_requests_total", route="/v1/chat/completions") == 1
    assert gateway.metric("llama_gateway_loads_total") == 1
    assert "team" not in gateway.get("/metrics").body.decode()

    # A batch that has begun is finished, although most of its records start after the DELETE.
    gate = folder / "gate"
    records = [chat("batch", gate=str(gate)) for _ in range(12)]
    batch = gateway.send("POST", f"{path}/invoke", records)
    wait_for(lambda: gateway.seen("batch"), "the batch to begin")
    deleting = gateway.send("DELETE", path, None, ADMIN)
    wait_for(lambda: gateway.get(path).status == 404, "the model to leave the list")
    gate.touch()
    assert ["choices" in each for each in json.load(batch.getresponse())] == [True] * 12
    assert (status(deleting), engines(gateway)) == (200, [])
    assert gateway.post(f"{path}/invoke", chat("late")).status == 404
    assert gateway.request("DELETE", path, None, ADMIN).status == 404
    assert "model-1" not in gateway.get("/metrics").body.decode()


def test_a_broken_model_harms_nobody_and_can_be_loaded_again(gateway, folder):
    cue_file(folder, "broken").write_text("it said a secret")
    answer = loading(gateway, folder, "b").getresponse()
    assert (answer.status, b"secret" in answer.read()) == (500, False)
    cue_file(folder, "broken").unlink()

    cue_file(folder, "loading").touch()
    abandoned = loading(gateway, folder, "b")
    wait_for(lambda: gateway.get("/metrics").body.count(b"model-1"), "the engine to start")
    abandoned.close()
    assert (gateway.ping(), gateway.get("/models").json()) == (200, {"models": []})
    cue_file(folder, "loading").unlink()
    wait_for(lambda: gateway.get("/models/b").status == 200, "the load to go on")

    engines(gateway)[0].kill()
    wait_for(lambda: gateway.get("/models/b").status == 404, "the model to be given up")
    assert gateway.ping() == 200


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"url": None}, 400, "'url'"),
        ({"model_name": "a\nb"}, 400, "'model_name'"),
        ({"model_name": "../ping"}, 400, "No URL could name"),
        ({"url": "{}/absent"}, 404, "no folder"),
        ({"url": "{}/empty"}, 400, "empty"),
        ({"url": "{}/outside"}, 400, "LLAMA_GATEWAY_ADAPTER_DIR"),
        ({"url": "{}/.."}, 400, "LLAMA_GATEWAY_ADAPTER_DIR"),
        ({"url": "models/chat"}, 400, "LLAMA_GATEWAY_ADAPTER_DIR"),
    ],
)
def test_a_bad_load_is_refused_with_its_cause(gateway, folder, fields, code, words):
    body = {"model_name": "bad", "url": "{}/chat"} | fields
    body["url"] = body["url"] and body["url"].format(folder / "models")
    answer = gateway.post("/models", body, ADMIN)
    assert answer.status == code
    assert words in answer.json()["error"]["message"]


def test_only_the_admin_changes_models_and_no_invocation_does(gateway, folder):
    body = {"model_name": "x", "url": str(folder / "models/chat")}
    assert gateway.post("/models", body).status == 403
    assert gateway.request("DELETE", "/models/x").status == 403
    routed = ADMIN | {"X-Amzn-SageMaker-Custom-Attributes": "route=/models"}
    assert gateway.post("/invocations", body, routed).json()["error"]["code"] == "unknown_route"


def test_a_model_that_can_never_fit_gets_no_507_and_no_engine(folder):
    with endpoint(folder, LLAMA_GATEWAY_MEMORY="640MiB") as gateway:
        answer = loading(gateway, folder, "large").getresponse()
        assert (answer.status, json.load(answer)["error"]["code"]) == (400, "model_too_large")
        assert gateway.get("/models").status == 200
        assert gateway.metric("llama_gateway_loads_total") == 0
        assert gateway.get("/models/large").status == 404
        gateway.wait_log("model_not_found")
        assert gateway.log.count('"method":"GET"') == 1  # The listing is not logged.


def test_the_list_comes_in_pages():
    class Many:
        def urls(self):
            return {f"{number:03} %41&é": "/m" for number in reversed(range(250))}

    pages, token = [], ""
    while token is not None:
        page = json.loads(list_models(Many(), f"next_page_token={quote(token)}").body)
        pages.append([each["modelName"] for each in page["models"]])
        token = page.get("nextPageToken")
    assert list(map(len, pages)) == [100, 100, 50]
    assert [name for page in pages for name in page] == sorted(Many().urls())


def test_an_adapter_is_refused_and_not_ignored(gateway, folder):
    assert status(loading(gateway, folder, "base")) == 200
    named = {"X-Amzn-SageMaker-Adapter-Identifier": "legal"}
    answer = gateway.post("/models/base/invoke", chat("adapted"), named)
    assert (answer.status, answer.json()["error"]["code"]) == (404, "adapter_not_found")
    assert gateway.seen("adapted") == []
    assert gateway.request("DELETE", "/models/base", None, ADMIN).status == 200


def test_the_status_of_one_model_shows_no_other(gateway, folder):
    for name in ("mine", "yours"):
        assert status(loading(gateway, folder, name)) == 200
        gateway.post(f"/models/{name}/invoke", chat(name), {"X-Request-Id": name})
    route = {"X-Amzn-SageMaker-Custom-Attributes": "route=/status.json?request=yours"}
    calls = [
        gateway.send("POST", f"/models/{name}/invoke", chat("held", gate=str(folder / "held")))
        for name in ("mine", "yours")
    ]
    wait_for(lambda: len(gateway.seen("held")) == 2, "both requests")
    document = gateway.post("/models/mine/invoke", {}, route).json()
    (folder / "held").touch()
    assert [status(each) for each in calls] == [200, 200]
    [row] = document["in_progress"]["oldest"]
    assert row["backend"] == document["models"][0]["name"]
    assert len(document["models"]) == 1
    assert [each["id"] for each in document["requests"]["latest"]] == ["mine"]
    assert document["requests"]["found"] == []
    for name in ("mine", "yours"):
        assert gateway.request("DELETE", f"/models/{name}", None, ADMIN).status == 200
