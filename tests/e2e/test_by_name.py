"""Two chat models and an embedder behind one gateway, chosen by name on the real engine."""

import json
from urllib.parse import quote

import pytest

from llama_gateway.api.body import multipart
from tests.support.gateway import running_gateway
from tests.support.random_models import sliding_window_model
from tests.support.real_models import chat_model, embedding_model

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SMALL = "--ctx-size 512 --parallel 2 --threads 1"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = tmp_path_factory.mktemp("named") / "gateway.toml"
    config.write_text(f"""
[backends.main]
aliases = ["gpt-4o-mini"]
defaults = {{ temperature = 0, max_tokens = 2, system = "Talk like a pirate." }}
max_tokens = 3

[backends.second]
model = '{sliding_window_model()}'
# The grammar keeps this model's random tokens valid UTF-8, which the older engine needs.
arguments = "{SMALL} --alias other --grammar 'root ::= [a-z]{{200}}'"
aliases = ["acme/second"]
max_tokens = 4

[backends.vectors]
model = '{embedding_model()}'
arguments = "--threads 1 --alias embedder"
""")
    env = {"LLAMA_GATEWAY_CONFIG": str(config)}
    with running_gateway(chat_model(), f"{SMALL} --alias first", env=env) as running:
        yield running


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        *((name, "other") for name in ("second", "acme/second", "other", " Second")),
        *((name, "first") for name in ("main", "gpt-4o-mini", "", None, " ")),
    ],
)
def test_the_name_picks_the_model(gateway, name, answers):
    answer = gateway.post(CHAT, HELLO | {"model": name, "max_tokens": 1}).json()
    assert answer["model"] == answers


@pytest.mark.parametrize("name", ["../stranger\n" + "x" * 500, 7])
def test_an_unknown_name_is_a_404_that_lists_the_names(gateway, name):
    body = HELLO | {"model": name, "input": "a", "inputs": "a"}
    for path in (CHAT, "/v1/embeddings", "/v1/messages", "/tokenize", "/props", "/invocations"):
        error = gateway.post(path, body).json()["error"]
        assert "main, first, second, other, vectors, embedder. To serve" in error["message"]
    assert b"stranger" not in gateway.get("/metrics").body
    assert name == 7 or f'"model":"../stranger%0A{"x" * 88}"' in gateway.log


def test_a_model_answers_to_its_reference_and_on_every_route(gateway):
    def props(name):
        answer = gateway.get(f"/props?model={quote(str(name))}")
        return answer.json().get("model_alias", answer.status)

    files = (chat_model(), sliding_window_model(), sliding_window_model().name)
    assert [*map(props, (*files, "vectors", "nobody"))] == [
        "first",
        *["other"] * 2,
        "embedder",
        404,
    ]
    assert gateway.post(f"{CHAT}?model=second", HELLO).json()["model"] == "other"


def test_each_listed_id_leads_to_its_model(gateway):
    listed = gateway.get("/v1/models").json()["data"]
    assert [each["id"] for each in listed] == ["first", "other", "embedder"]
    assert gateway.get("/v1/models/acme/second").json()["id"] == "other"


def test_each_record_of_a_batch_names_its_own(gateway):
    records = [HELLO | {"model": "second"}, HELLO, {"input": "a", "model": "vectors"}]
    records.append({"url": CHAT, "body": HELLO | {"model": "second"}})
    *plain, wrapped = gateway.post("/invocations", records).json()
    models = [each["model"] for each in (*plain, wrapped["response"]["body"])]
    assert models == ["other", "first", "embedder", "other"]


@pytest.mark.parametrize(
    ("path", "name"), [(CHAT, "vectors"), ("/v1/embeddings", "first"), ("/invocations", "main")]
)
def test_no_other_model_answers_for_one_that_cannot_serve_the_route(gateway, path, name):
    refusal = gateway.post(path, (HELLO if path == CHAT else {"input": "a"}) | {"model": name})
    assert (refusal.status, refusal.json()["error"]["code"]) == (400, "wrong_model")


def test_a_name_counts_inside_an_envelope(gateway):
    for envelope in ({"model": "second"}, '{"model": "second"}'):
        assert gateway.post(CHAT, HELLO | {"extra_body": envelope}).json()["model"] == "other"
    lmi = {"inputs": "a", "parameters": {"model": "nobody"}}
    assert gateway.post("/invocations", lmi).status == 404


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, HELLO | {"n": 2}),
        ("/v1/completions", {"prompt": ["One two", "Three"]}),
        ("/completion", {"prompt": "One two", "n": 2}),
        ("/completion", {"prompt": " " * 4000}),
    ],
)
def test_probabilities_change_no_count(gateway, path, body):
    def counted():
        series = (f"llama_gateway_{kind}_tokens_total" for kind in ("prompt", "generation"))
        return [gateway.metric(each, backend="main") for each in series]

    def counts(fields):
        before = counted()
        answer = gateway.post(path, body | {"ignore_eos": True} | fields)
        assert answer.status == 200, answer.body
        usage = {} if path == "/completion" else answer.json()["usage"]
        usage.pop("prompt_tokens_details", None)
        return usage, [now - then for now, then in zip(counted(), before, strict=True)]

    assert counts({"logprobs": True, "n_probs": 50}) == counts({})


def test_a_form_names_its_model(gateway):
    parts = [multipart.file_part("file", b"RIFF\0\0\0\0WAVE"), multipart.Part("model", b"second")]
    form, content_type = multipart.build(parts)
    refusal = gateway.post("/v1/audio/transcriptions", form, {"Content-Type": content_type})
    assert "'second' cannot serve" in refusal.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, HELLO),
        (CHAT, HELLO | {"max_tokens": None, "n_predict": -1}),
        (CHAT, HELLO | {"max_completion_tokens": "99"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 99}),
        ("/completion", {"prompt": "a", "n_predict": 99}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 99}),
        ("/v1/messages", HELLO | {"max_tokens": 99}),
        ("/invocations", {"inputs": "a", "parameters": {"max_new_tokens": 99}}),
    ],
)
def test_no_spelling_gets_past_the_cap(gateway, path, body):
    def generated():
        return gateway.metric("llama_gateway_generation_tokens_total", backend="second")

    before = generated()
    assert gateway.post(path, body | {"model": "second"}).status == 200
    assert generated() - before == 4


def test_a_form_cannot_get_past_the_cap(gateway):
    form, content_type = multipart.from_json({"prompt": "a", "model": "second", "n_predict": 9})
    answer = gateway.post("/completion", form, {"Content-Type": content_type})
    assert answer.json()["tokens_predicted"] == 4


def test_defaults_fill_only_what_the_caller_left_out(gateway):
    def prompt(*messages):
        body = {"messages": [*messages, *HELLO["messages"]]}
        return json.dumps(gateway.post("/apply-template", body).json())

    def length(**fields):
        answer = gateway.post(CHAT, HELLO | {"ignore_eos": True} | fields).json()
        return answer["usage"]["completion_tokens"]

    assert "pirate" in prompt()
    assert "pirate" not in prompt({"role": "System", "content": "Be brief."})
    assert [length(), length(max_completion_tokens=1), length(max_tokens=9)] == [2, 1, 3]
