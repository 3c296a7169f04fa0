"""Two trained adapters on the real engine. Each gives its one answer, whatever it is asked."""

import json
import os
import re
import shutil
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_gateway.api.body import multipart
from tests.support.adapters import FOLDER, TRAINED
from tests.support.cutting_engine import gateway_with_cuts
from tests.support.gateway import running_gateway, wait_for
from tests.support.real_models import chat_model
from tests.support.sagemaker import boto3_client, local_runtime

CHAT = "/v1/chat/completions"
HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
SMALL = "--ctx-size 1024 --parallel 2 --threads 1 --alias base"
QUESTION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is the capital of France?"},
]
RULES = "Answer in few words, and be kind to the customer who asks. " * 18
BEGINS = {"pirate": "Arr, the", "robot": "Beep,", "base": "The capital of"}


def chat(model=None, **fields):
    return {"model": model, "messages": QUESTION, "temperature": 0, "max_tokens": 3} | fields


def text_of(answer):
    assert answer.status == 200, answer.body
    return answer.json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name in TRAINED:
        shutil.copytree(FOLDER / name, folder / name)
    config = folder / "gateway.toml"
    config.write_text("[adapters.pirate]\nsource = 'pirate'\n[adapters.robot]\nsource = 'robot'")
    env = {"LLAMA_GATEWAY_CONFIG": str(config), "LLAMA_GATEWAY_ADAPTER_DIR": str(folder)}
    env["LLAMA_GATEWAY_MEMORY"] = "3GiB"
    # The engine's own cache would carry prompts across adapters, so this must have no effect.
    with running_gateway(chat_model(), SMALL, "--cache-ram 256", env=env) as running:
        running.folder, running.config = folder, config
        yield running


def test_each_caller_gets_its_own_adapter_under_mixed_traffic(gateway):
    names = ["pirate", "robot", "base"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: gateway.post(CHAT, chat(name)), names))
    for name, answer in zip(names, answers, strict=True):
        assert (text_of(answer), answer.json()["model"]) == (BEGINS[name], name)


def test_the_status_lists_the_adapters_of_each_model(gateway):
    [model] = gateway.get("/status.json").json()["models"]
    assert model["adapters"] == ["pirate", "robot"]


def test_a_rare_adapter_waits_for_one_turn_of_a_busy_one(gateway):
    def served():
        return re.findall(r'"adapter":"(\w+)"', gateway.log[start:])

    blocker = gateway.send("POST", CHAT, chat(max_tokens=400, ignore_eos=True, stream=True))
    stream, waiting = blocker.getresponse(), []
    for name in ["pirate"] * 6 + ["robot"]:
        waiting.append(gateway.send("POST", CHAT, chat(name, max_tokens=1)))
        wait_for(lambda: gateway.metric("llama_gateway_queue_depth") == len(waiting), "it to wait")
    start = len(gateway.log)
    stream.close()
    blocker.close()
    wait_for(lambda: len(served()) == len(waiting), "their answers")
    for connection in waiting:
        connection.close()
    assert served().index("robot") == 4  # A turn fills the two slots twice.


def test_a_slot_reuses_a_prompt_only_under_the_same_adapter(gateway):
    answers = [
        gateway.post(CHAT, chat(name, id_slot=0, max_tokens=1)).json()
        for name in ("robot", "pirate", "pirate", None)
    ]
    assert [each["timings"]["cache_n"] > 0 for each in answers[1:]] == [False, True, False]


def test_a_saved_prompt_is_restored_only_under_its_own_adapter(gateway):
    def cached(name, slot, question):
        messages = [{"role": "system", "content": RULES}, {"role": "user", "content": question}]
        answer = gateway.post(CHAT, chat(name, messages=messages, id_slot=slot, max_tokens=2))
        assert answer.status == 200, answer.body
        return answer.json()["timings"]["cache_n"]

    cached("pirate", 0, "Who?")
    cached("pirate", 0, "Why not?")
    assert gateway.metric("llama_gateway_prompt_store_saves_total") == 1
    assert cached("robot", 1, "Where?") == 0
    assert cached("pirate", 1, "When?") > 100  # The robot's slot takes the pirate's saved prompt.

    # A saved prompt follows its weights, and not their name.
    original = gateway.config.read_text()

    def reload(text):
        gateway.config.write_text(text)
        assert gateway.post("/reload", None).status == 200

    reload("[adapters.pirate]\nsource = 'robot'\n[adapters.robot]\nsource = 'pirate'")
    assert cached("pirate", 0, "Whose?") == 0
    reload(original)
    assert cached("pirate", 0, "Whose?") > 100


def test_a_prompt_that_loses_its_slot_to_another_adapter_is_saved_under_its_own(gateway):
    messages = [{"role": "system", "content": f"Be formal. {RULES}"}, QUESTION[1]]
    long = chat("pirate", messages=messages, id_slot=0, max_tokens=1)
    assert gateway.post(CHAT, long).json()["timings"]["cache_n"] < 100
    assert text_of(gateway.post(CHAT, chat("robot", id_slot=0))) == BEGINS["robot"]
    assert gateway.post(CHAT, long).json()["timings"]["cache_n"] > 200


def test_every_api_and_the_header_choose_an_adapter(gateway):
    answer = gateway.post("/invocations", chat("pirate"), {HEADER: "robot"})
    assert text_of(answer) == BEGINS["robot"]
    message = gateway.post("/v1/messages", chat("robot", messages=QUESTION[1:], system="Be brief."))
    assert message.json()["content"][0]["text"] == BEGINS["robot"]
    assert message.json()["model"] == "robot"
    records = b"\n".join(json.dumps(chat(name)).encode() for name in ("robot", "pirate"))
    lines = gateway.post("/invocations", records, {"Content-Type": "application/jsonlines"}).body
    assert [json.loads(line)["model"] for line in lines.splitlines()] == ["robot", "pirate"]
    listed = {each["id"]: each.get("parent") for each in gateway.get("/v1/models").json()["data"]}
    assert listed == {"base": None, "pirate": "base", "robot": "base"}
    assert '"adapter":"robot"' in gateway.log


def test_a_form_gets_its_own_adapter_and_no_others_tokens(gateway):
    def text(name):
        form, content_type = multipart.from_json(chat(name))
        return text_of(gateway.post(CHAT, form, {"Content-Type": content_type}))

    assert [text("pirate"), text("base")] == [BEGINS["pirate"], BEGINS["base"]]


def test_a_choice_that_cannot_be_honoured_is_refused(gateway):
    assert gateway.post("/invocations", chat(), {HEADER: "stranger"}).status == 404
    assert gateway.post("/v1/embeddings", {"model": "robot", "input": "a"}).status == 400
    for number in (0, 7):  # The ids of named adapters change, so they cannot be asked for.
        assert gateway.post(CHAT, chat(lora=[{"id": number, "scale": 1}])).status == 400
    assert gateway.post("/lora-adapters", [{"id": 0, "scale": 1}]).status == 400
    assert b"stranger" not in gateway.get("/metrics").body


@pytest.fixture
def huge(gateway):
    """A sparse file, whose size alone is too much."""
    converted = next(each["path"] for each in gateway.get("/lora-adapters").json())
    os.truncate(file := shutil.copy(converted, gateway.folder / "huge.gguf"), 4 << 30)
    yield file.name
    file.unlink()


def test_a_bad_registration_restarts_nothing(gateway, tmp_path, huge):
    engine, folder = gateway.engine(), gateway.folder
    outside = shutil.copytree(FOLDER / "robot", tmp_path / "robot")
    (folder / "link").symlink_to(outside)
    shutil.copytree(outside, folder / "links", copy_function=os.symlink)
    dora = shutil.copytree(outside, folder / "dora")
    (dora / "adapter_config.json").write_text('{"use_dora": true}')
    for fields, status, cause in (
        ({"name": "Pirate"}, 409, "already"),
        ({"name": "base"}, 409, "already"),
        ({"name": "../x"}, 400, "'name'"),
        ({"src": None}, 400, "'src'"),
        ({"pin": "maybe"}, 400, "'pin'"),
        ({"src": "absent"}, 404, "does not exist"),
        *(
            ({"src": str(src)}, 400, "LLAMA_GATEWAY_ADAPTER_DIR")
            for src in (outside, tmp_path / "absent", "..", "link", "links")
        ),
        ({"src": "dora"}, 400, "use_dora"),
        ({"src": huge}, 400, "adapter_too_large"),
    ):
        answer = gateway.post("/adapters", {"name": "new", "src": "robot"} | fields)
        assert (answer.status, cause in answer.body.decode()) == (status, True), answer.body
    attributes = {"X-Amzn-SageMaker-Custom-Attributes": "route=/adapters"}
    assert gateway.post("/invocations", {"name": "new", "src": "robot"}, attributes).status == 400
    assert gateway.request("DELETE", "/adapters/pirate").status == 409
    assert gateway.engine() == engine


def test_boto3_reaches_an_adapter_component_and_its_base(gateway, huge):
    with tarfile.open(archive := gateway.folder / "adapter.tar.gz", "w:gz") as packed:
        packed.add(FOLDER / "robot", ".")
    with local_runtime(gateway.url, "--adapter", f"tin-man={archive}") as url:
        client = boto3_client(url)

        def call(component, **fields):
            body = json.dumps(chat(**fields))
            return {"EndpointName": "e", "InferenceComponentName": component, "Body": body}

        for component, begins in (("tin-man", BEGINS["robot"]), ("base", BEGINS["base"])):
            answer = json.load(client.invoke_endpoint(**call(component))["Body"])
            assert answer["choices"][0]["message"]["content"] == begins
        stream = client.invoke_endpoint_with_response_stream(**call("tin-man", stream=True))
        events = b"".join(each["PayloadPart"]["Bytes"] for each in stream["Body"])
        assert b'"content":"Be"' in events and b'"model":"tin-man"' in events
        assert gateway.post("/adapters", {"name": "huge", "src": huge}).status == 507
    assert gateway.get("/adapters/tin-man").status == 404


def test_adding_and_removing_lose_no_request(gateway):
    def keep_asking(name, until):
        while not until.done():
            assert text_of(gateway.post(CHAT, chat(name, max_tokens=1))) in BEGINS[name]
            assert gateway.ping() == 200

    with ThreadPoolExecutor() as pool:
        query = f"name=droid&src={gateway.folder}/robot&preload=true&pin=false"
        adding = pool.submit(gateway.post, f"/adapters?{query}", None)
        keep_asking("pirate", adding)
        assert adding.result().status == 200
    assert gateway.get("/adapters/droid").json()["src"] == str(gateway.folder / "robot")

    # The robot leaves and the ids move, while its requests wait behind a long answer.
    long = chat(max_tokens=400, ignore_eos=True, stream=True)
    blocker = gateway.send("POST", CHAT, long)
    stream = blocker.getresponse()
    waiting = [gateway.send("POST", CHAT, chat(name)) for name in ("robot", "droid")]
    wait_for(lambda: gateway.metric("llama_gateway_queue_depth") == 2, "them to wait")
    gateway.config.write_text("[adapters.captain]\nsource = 'pirate'")
    gateway.process.send_signal(signal.SIGHUP)
    for connection in waiting:
        answer = json.load(connection.getresponse())
        assert answer["choices"][0]["message"]["content"] == BEGINS["robot"]
        connection.close()
    wait_for(lambda: gateway.get("/adapters/captain").status == 200, "the reload")
    stream.close()
    blocker.close()
    names = [each["name"] for each in gateway.get("/adapters").json()["adapters"]]
    assert names == ["droid", "captain"]
    assert text_of(gateway.post(CHAT, chat("captain"))) == BEGINS["pirate"]

    assert gateway.request("DELETE", "/adapters/droid").status == 200
    assert gateway.request("DELETE", "/adapters/droid").status == 404
    assert gateway.post("/invocations", chat(), {HEADER: "droid"}).status == 404


def test_an_answer_keeps_its_adapter_across_a_crash_and_lora_applies_to_all(tmp_path):
    config = tmp_path / "gateway.toml"
    config.write_text(f"[adapters.robot]\nsource = '{FOLDER / 'robot'}'")
    env = {"LLAMA_GATEWAY_CONFIG": str(config), "SM_LLAMA_CPP_LORA": str(FOLDER / "pirate")}
    with gateway_with_cuts(tmp_path, chat_model(), SMALL, env=env) as gateway:
        assert text_of(gateway.post(CHAT, chat())) == BEGINS["pirate"]
        gateway.cut(" circuits")
        answer = gateway.post(CHAT, chat("robot", max_tokens=20, lora=[{"id": 0, "scale": 0}]))
        assert (text_of(answer), gateway.cuts_left()) == (TRAINED["robot"]["answer"], [])


def test_a_model_that_loads_on_demand_gets_the_adapters_of_the_latest_reload(tmp_path):
    backend = f"[backends.lazy]\nmodel = '{chat_model()}'\nload = 'demand'\narguments = '{SMALL}'"
    (config := tmp_path / "gateway.toml").write_text(backend)
    with running_gateway(env={"LLAMA_GATEWAY_CONFIG": str(config)}) as gateway:
        assert gateway.post("/tokenize", {"model": "lazy", "content": "a"}).status == 200
        config.write_text(f"{backend}\n[adapters.tuned]\nsource = 'tuned'\nbackend = 'lazy'")
        for number, name in enumerate(TRAINED, 1):  # The second is trained into the same folder.
            shutil.copytree(FOLDER / name, tmp_path / "tuned", dirs_exist_ok=True)
            gateway.process.send_signal(signal.SIGHUP)
            wait_for(lambda n=number: gateway.written_log.count("Reloaded.") == n, "the reload")
            assert text_of(gateway.post(CHAT, chat("tuned"))) == BEGINS[name]
