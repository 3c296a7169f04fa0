"""The main job, with the real engine and the real OpenAI client."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.gateway import TWO_THREADS, running_gateway, wait_for
from tests.support.real_models import CHAT, chat_model
from tests.support.streams import finish

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"messages": FRANCE, "max_tokens": 900, "ignore_eos": True}
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


@pytest.fixture(scope="module")
def gateway():
    env = {"SM_LLAMA_CPP_CTX_SIZE": "2048", "SM_LLAMA_CPP_PARALLEL": "2"}
    with running_gateway(CHAT, "--threads", 1, env=env) as running:
        yield running


def client_of(gateway, key="none"):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0)


def ask(gateway, **more):
    options = {"model": "any", "messages": FRANCE, "temperature": 0, "max_tokens": 7} | more
    return client_of(gateway).chat.completions.create(**options)


def endless_stream(gateway, **more):
    stream = ask(gateway, stream=True, max_tokens=900, extra_body={"ignore_eos": True, **more})
    next(stream), next(stream)
    return stream


def busy_slots(gateway):
    return sum(slot["is_processing"] for slot in gateway.get("/slots").json())


def test_chat(gateway):
    answer = ask(gateway)
    assert answer.choices[0].message.content == "The capital of France is Paris."
    assert answer.usage.prompt_tokens == 37
    assert f"curl -N {gateway.url}/invocations" in gateway.log


def test_invocations_streams_tokens(gateway):
    body = {"messages": FRANCE, "temperature": 0, "max_tokens": 7, "stream": True}
    stream = finish(gateway.send("POST", "/invocations", body))
    pieces = [record["choices"][0]["delta"].get("content") for record in stream.records]
    assert [*filter(None, pieces)] == ["The", " capital", " of", " France", " is", " Paris", "."]
    assert stream.whole and stream.raw.endswith(b"data: [DONE]\n\n")


def test_forty_streams_back_to_back(gateway):
    create = client_of(gateway).chat.completions.create
    for _ in range(40):
        stream = create(model="", messages=FRANCE, temperature=0, max_tokens=2, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "The capital"


def test_a_large_body_is_served_but_a_hopeless_prompt_is_not_tokenized(gateway):
    padded = {"messages": FRANCE, "max_tokens": 1, "stream": False, "metadata": "x" * 3_000_000}
    assert gateway.post("/invocations", padded).json()["usage"]["prompt_tokens"] == 37
    error = gateway.post("/invocations", {"prompt": "x" * 3_000_000}).json()["error"]
    assert error["message"].startswith("The prompt has 3,000,000 characters")


def test_the_gateways_own_errors_are_readable_in_a_browser(gateway):
    answer = gateway.post("/v1/chat/completions", b"{", {"Origin": "http://app.test"})
    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (
        400,
        "http://app.test",
    )


def test_route_attribute_dispatches(gateway):
    headers = {ATTRIBUTES: "trace=1;route=/tokenize,tenant=a"}
    assert len(gateway.post("/invocations", {"content": "Hi there"}, headers).json()["tokens"]) == 2


def test_a_running_chat_can_be_controlled_through_invocations(gateway):
    path, body = "/v1/chat/completions/control", {"id": "gone", "action": "reasoning_end"}
    routed = {"X-Amzn-SageMaker-Custom-Attributes": f"route={path}"}
    answer = gateway.post("/invocations", body, routed)
    if answer.status == 404:  # The older engine lacks the route, and says so itself.
        assert answer.json()["error"]["message"] == "File Not Found"
    else:
        assert (answer.status, answer.json()["success"]) == (200, False)


def test_models_are_listed_and_retrieved(gateway):
    models = client_of(gateway).models
    assert [model.id for model in models.list()] == [CHAT]
    assert models.retrieve(CHAT).id == CHAT
    with pytest.raises(openai.NotFoundError, match=CHAT):
        models.retrieve("gpt-4")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "prompt"),
    [
        ("/v1/chat/completions", {"messages": FRANCE, "max_tokens": 2, "n": 2}, 37),
        ("/v1/completions", {"prompt": ["One two three", "One two"], "max_tokens": 2}, 5),
        ("/v1/chat/completions", {"messages": FRANCE, "max_tokens": 4}, 37),
        ("/v1/completions", {"prompt": "One two three", "max_tokens": 4}, 3),
        ("/completion", {"prompt": "One two three", "n_predict": 4}, 3),
        ("/v1/messages", {"messages": FRANCE, "max_tokens": 4}, 37),
        ("/v1/responses", {"input": FRANCE[0]["content"], "max_output_tokens": 4}, 37),
    ],
)
def test_tokens_are_counted_exactly(gateway, path, body, prompt, stream):
    def counts():
        names = ("llama_gateway_prompt_tokens_total", "vllm:generation_tokens_total")
        return [gateway.metric(name) for name in names]

    before = counts()
    assert gateway.post(path, body | {"stream": stream, "temperature": 0}).status == 200
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [prompt, 4]


def test_the_engines_own_series_are_on_the_page(gateway):
    ask(gateway)
    wait_for(lambda: gateway.metric("llamacpp:tokens_predicted_total") >= 7, "the engine's series")
    assert gateway.metric("llama_gateway_engine_memory_bytes") > 100e6
    assert gateway.metric("llama_gateway_model_info", model=CHAT, context="1024") == 1


def test_an_abandoned_request_frees_its_slot_beside_a_stream(gateway):
    with endless_stream(gateway):
        abandoned = gateway.send("POST", "/invocations", ENDLESS)
        wait_for(lambda: busy_slots(gateway) == 2, "both to run")
        abandoned.close()
        wait_for(lambda: busy_slots(gateway) < 2, "the slot to be freed")
        # Left alone, it would have ended after the stream, which began first.
        assert gateway.metric("llama_gateway_requests_running") == 1
    wait_for(lambda: busy_slots(gateway) == 0, "the stream's slot to be freed")


def test_an_abandoned_prefill_ends_with_its_batch_and_progress_stays_hidden():
    def prefilled():
        return gateway.post("/completion", long | {"n_predict": 1}).json()["timings"]["cache_n"]

    long = {"prompt": "word " * 500}
    with running_gateway(chat_model(), "-c", 2048, "-np", 2, "-b", 32, "-t", 1) as gateway:
        with endless_stream(gateway):
            abandoned = gateway.send("POST", "/completion", long | {"stream": True})
            wait_for(lambda: busy_slots(gateway) == 2, "both to run")
            abandoned.close()
            wait_for(lambda: busy_slots(gateway) < 2, "the slot to be freed")
        assert prefilled() < 450
        body = {"prompt": "word " * 120, "n_predict": 1, "stream": True, "cache_prompt": False}
        assert b"progress" not in gateway.post("/completion", body).body.split(b'"stop":true')[0]
        asked = gateway.post("/completion", body | {"return_progress": True})
        assert b"prompt_progress" in asked.body


def test_a_crash_cuts_a_stream_with_a_grammar_loudly_and_nothing_else(gateway):
    stream, engine = endless_stream(gateway, grammar="root ::= [a-z ]+"), gateway.engine()
    engine.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(ask, gateway) for _ in range(3)]
        wait_for(lambda: gateway.metric("llama_gateway_queue_depth") == 2, "two to queue")
        assert gateway.ping() == 200
        engine.kill()
        with pytest.raises(openai.APIError, match="crashed while it ran this request"):
            list(stream)
        texts = {answer.result().choices[0].message.content for answer in answers}
    assert texts == {"The capital of France is Paris."}
    assert gateway.metric("llama_gateway_restarts_total") == 1


def test_a_frozen_engine_is_replaced_and_sigterm_drains():
    env = {"LLAMA_GATEWAY_STALL_TIMEOUT": "1"}
    with running_gateway(chat_model(), "-c", 512, "-np", 1, "-t", 1, env=env) as gateway:
        gateway.engine().send_signal(signal.SIGSTOP)
        assert ask(gateway).choices[0].message.content.endswith("Paris.")
        assert gateway.metric("llama_gateway_restarts_total") == 1

        engine = gateway.engine()
        silent = {"prompt": " 1" * 240, "max_tokens": 1}  # a prefill that may outlast the timeout
        assert gateway.post("/v1/completions", silent).status == 200
        assert engine.is_running()
        stream = ask(gateway, stream=True, max_tokens=40, extra_body={"ignore_eos": True})
        gateway.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert gateway.process.wait(30) == 0
        assert not engine.is_running()


def test_prompts_that_fit_alone_do_not_overflow_a_shared_cache():
    def complete(number):
        body = {"prompt": f" {number}" * 140, "max_tokens": 4, "stream": bool(number % 2)}
        return finish(gateway.send("POST", "/v1/completions", body))

    arguments = ("-c", 512, "-np", 4, "--kv-unified", "-t", 1)
    with running_gateway(chat_model(), *arguments) as gateway, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(complete, range(4)))
        assert [(each.status, each.whole, each.error) for each in answers] == [
            (200, True, None)
        ] * 4
        assert gateway.metric("llama_gateway_replays_total") == 0
        too_long = gateway.post("/v1/completions", {"prompt": " 1" * 400, "stream": True})
        assert (too_long.status, too_long.json()["error"]["n_ctx"]) == (400, 512)


def test_an_answer_that_outgrows_a_shared_cache_is_paused_and_continued():
    def complete(prompt):
        body = {"prompt": prompt, "ignore_eos": True, "stream": True}
        return finish(gateway.send("POST", "/v1/completions", body))

    # Each answer is expected to take 256 tokens, with which both would fit, and takes 300.
    arguments = ("-c", 768, "-np", 2, "--kv-unified", "--n-predict", 300, *TWO_THREADS)
    with running_gateway(chat_model(), *arguments) as gateway, ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(complete, [" one" * 115, " two" * 115]))
        assert [each.records[-1]["usage"]["completion_tokens"] for each in answers] == [300, 300]
        assert gateway.metric("llama_gateway_replays_total", reason="paused") >= 1
        assert gateway.metric("llama_gateway_replays_total", reason="overflow") == 0


def test_questions_on_a_shared_document_prefill_it_once():
    document = " ".join(f"Fact {n} is that the river runs north of town." for n in range(30))

    def question(number):
        body = {"prompt": f"{document} Question {number}:", "max_tokens": 2}
        return gateway.post("/v1/completions", body).json()["timings"]["prompt_n"]

    arguments = ("-c", 2048, "-np", 4, "-t", 1)
    with running_gateway(chat_model(), *arguments) as gateway, ThreadPoolExecutor(4) as pool:
        *followers, leader = sorted(pool.map(question, range(4)))
    assert leader > 300 and max(followers) < 10


def test_the_key_guards_all_that_the_engine_would_and_a_scrape_wakes_nobody():
    arguments = ("-c", 512, "-np", 1, "-t", 1, "--sleep-idle-seconds", 1)
    key = {"X-Api-Key": "hunter2"}
    with running_gateway(chat_model(), *arguments, env={"LLAMA_API_KEY": "hunter2"}) as gateway:
        for path in ("/ping", "/health", "/v1/health", "/execution-parameters"):
            assert gateway.get(path).status == 200
        for path in ("/props", "/slots", "/metrics", "/ping/../props", "//slots/", "/%70rops"):
            assert (gateway.get(path).status, gateway.get(path, key).status) == (401, 200), path
        for path in ("/invocations", "/v1/chat/completions", "/health/../completion", "/other"):
            # Refused although the promised body never comes.
            assert gateway.post(path, None, {"Content-Length": "1000"}).status == 401
        with pytest.raises(openai.AuthenticationError):
            client_of(gateway, "wrong").chat.completions.create(model="", messages=FRANCE)
        assert client_of(gateway, "hunter2").models.list().data
        assert "SageMaker cannot forward" in gateway.log and "hunter2" not in gateway.log

        def asleep():
            return json.loads(gateway.get("/props", key).body)["is_sleeping"]

        wait_for(asleep, "the engine to sleep")
        assert b"llamacpp:" in gateway.get("/metrics", key).body
        assert asleep()
        assert gateway.post("/invocations", {"prompt": "Hi", "max_tokens": 1}, key).status == 200
