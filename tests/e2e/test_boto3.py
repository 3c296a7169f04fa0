"""Real boto3, through `sagemaker local` and the gateway, to the real engine."""

import base64
import io
import json
import subprocess
import wave
from contextlib import closing, contextmanager

import pytest
from botocore.exceptions import EventStreamError
from PIL import Image, ImageDraw, ImageFont
from urllib3 import encode_multipart_formdata

from llama_gateway.tools.sagemaker.stream import StreamParser, read_records, text_of
from tests.support.backends import backends_config
from tests.support.gateway import COMMAND, TWO_THREADS, running_gateway, wait_for
from tests.support.real_models import chat_model, vision_folder
from tests.support.sagemaker import boto3_client, local_runtime

QUESTION = "What is the capital of France?"
PARIS = "The capital of France is Paris."
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 8, "temperature": 0}
ENDLESS = CHAT | {"max_tokens": 1500, "ignore_eos": True, "stream": True}


@contextmanager
def endpoint(model, env=None):
    arguments = (*TWO_THREADS, "--parallel", "1", "--ctx-size", "2048")
    with (
        running_gateway(model, *arguments, env=env) as gateway,
        local_runtime(gateway.url, "--scramble-parts") as url,
    ):
        yield gateway, boto3_client(url)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    config = backends_config(tmp_path_factory.mktemp("backends"))
    env = {"LLAMA_GATEWAY_CONFIG": str(config), "LLAMA_GATEWAY_QUEUE_SIZE": "0"}
    with endpoint(chat_model(), env) as pair:
        yield pair


@pytest.fixture
def gateway(shared):
    """Idle, because nothing may queue."""
    gateway = shared[0]
    gateway.wait_ready()
    wait_for(lambda: not gateway.metric("llama_gateway_requests_running"), "a free slot")
    return gateway


@pytest.fixture
def client(shared, gateway):
    return shared[1]


def request(body, **more):
    return {"EndpointName": "e", "ContentType": "application/json", "Body": json.dumps(body)} | more


def parts(response):
    return (event["PayloadPart"]["Bytes"] for event in response["Body"])


def test_chat(client):
    answer = json.load(client.invoke_endpoint(**request(CHAT))["Body"])
    assert answer["choices"][0]["message"]["content"].startswith(PARIS)
    assert answer["usage"]["prompt_tokens"] == 37


def test_streaming(client):
    response = client.invoke_endpoint_with_response_stream(**request(CHAT | {"stream": True}))
    assert response["ContentType"].startswith("text/event-stream")
    assert "".join(map(text_of, read_records(parts(response)))).startswith(PARIS)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": QUESTION, "max_output_tokens": 3}),
        ("/completion", {"prompt": QUESTION, "n_predict": 3, "ignore_eos": True}),
        (None, {"inputs": "The capital of France", "parameters": {"max_new_tokens": 3}}),
    ],
)
def test_the_parser_knows_how_each_dialect_ends(client, route, body):
    attributes = {"CustomAttributes": f"route={route}"} if route else {}
    call = request(body | {"stream": True}, **attributes)
    response = client.invoke_endpoint_with_response_stream(**call)
    assert "".join(map(text_of, read_records(parts(response))))


def test_the_invoke_command(client):
    arguments = ["e", "--body", "-", "--endpoint-url", client.meta.endpoint_url]
    body = json.dumps(CHAT | {"stream": True})
    output = subprocess.check_output(
        [COMMAND, "sagemaker", "invoke", *arguments], input=body, text=True
    )
    assert output.startswith(PARIS)


@pytest.mark.parametrize("attributes", [{}, {"CustomAttributes": "route=/v1/embeddings"}])
def test_embeddings(client, attributes):
    response = client.invoke_endpoint(**request({"input": ["one", "two"]}, **attributes))
    assert [len(item["embedding"]) for item in json.load(response["Body"])["data"]] == [384, 384]


def test_speech(client):
    body = {"input": "Hello from SageMaker.", "response_format": "wav"}
    response = client.invoke_endpoint(**request(body, CustomAttributes="route=/v1/audio/speech"))
    assert response["ContentType"].startswith("audio/")
    with wave.open(io.BytesIO(response["Body"].read())) as sound:
        assert sound.getnframes() / sound.getframerate() > 0.5


def test_a_multipart_body_keeps_its_boundary(client):
    body, content_type = encode_multipart_formdata({"file": ("a.wav", b"RIFF", "audio/wav")})
    attributes = "route=/v1/audio/transcriptions"
    with pytest.raises(client.exceptions.ModelError, match="audio") as raised:
        client.invoke_endpoint(
            EndpointName="e", Body=body, ContentType=content_type, CustomAttributes=attributes
        )
    assert raised.value.response["OriginalStatusCode"] == 501  # read, but this model cannot hear


def test_a_full_queue_is_a_429_on_both_calls(client):
    with closing(client.invoke_endpoint_with_response_stream(**request(ENDLESS))["Body"]):
        for call in (client.invoke_endpoint, client.invoke_endpoint_with_response_stream):
            with pytest.raises(client.exceptions.ModelError) as raised:
                call(**request(CHAT))
            assert raised.value.response["OriginalStatusCode"] == 429
            error = json.loads(raised.value.response["OriginalMessage"])["error"]
            assert error["type"] == "rate_limit_error"


def killed_in_mid_stream(client, gateway, body):
    """The records of a stream whose engine is killed at the first text."""
    parser, killed = StreamParser(), False
    for part in parts(client.invoke_endpoint_with_response_stream(**request(body))):
        for record in parser.feed(part):
            if text_of(record) and not killed:
                gateway.engine().kill()
                killed = True
            yield record


def test_a_stream_continues_after_a_crash(client, gateway):
    body = ENDLESS | {"max_tokens": 60, "stream_options": {"include_usage": True}}
    records = list(killed_in_mid_stream(client, gateway, body))
    assert "".join(map(text_of, records)).startswith(PARIS)
    assert records[-1]["usage"]["completion_tokens"] == 60


def test_a_stream_that_cannot_continue_raises_and_the_next_call_works(client, gateway):
    records = []
    with pytest.raises(EventStreamError, match="ModelStreamError"):
        for record in killed_in_mid_stream(client, gateway, ENDLESS | {"grammar": "root ::= .+"}):
            records.append(record)
    assert records[-1]["error"]["message"]
    wait_for(lambda: gateway.post("/invocations", CHAT).status == 200, "the restart")
    assert PARIS.encode() in client.invoke_endpoint(**request(CHAT))["Body"].read()


def test_ocr():
    page, png = Image.new("RGB", (512, 200), "white"), io.BytesIO()
    ImageDraw.Draw(page).text((30, 60), "INVOICE 4821", "black", ImageFont.load_default(60))
    page.save(png, "PNG")
    body = {"image": base64.b64encode(png.getvalue()).decode(), "max_tokens": 16}
    with endpoint(vision_folder()) as (_, client):
        [result] = json.load(client.invoke_endpoint(**request(body))["Body"])["results"]
    assert "4821" in result["text"]
