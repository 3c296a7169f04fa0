"""The local Runtime as boto3 sees it."""

import asyncio
import socket

import pytest
from botocore.exceptions import ClientError, EventStreamError

from llama_gateway.tools.sagemaker.local import Limits, runtime_app
from tests.gateway.tools.sagemaker.containers import answering, drop, hang, streaming
from tests.support.sagemaker import boto3_client

BOTH_CALLS = pytest.mark.parametrize(
    "operation", ["invoke_endpoint", "invoke_endpoint_with_response_stream"]
)


async def call(url, operation="invoke_endpoint", **parameters):
    method = getattr(boto3_client(url), operation)
    return await asyncio.to_thread(method, **{"EndpointName": "any", "Body": b"{}", **parameters})


async def stream(url):
    return await call(url, "invoke_endpoint_with_response_stream")


async def collect(response, parts):
    events = (event["PayloadPart"]["Bytes"] for event in response["Body"])
    await asyncio.to_thread(parts.extend, events)
    return parts


async def refusal(*arguments, **parameters):
    with pytest.raises(ClientError) as raised:
        await call(*arguments, **parameters)
    return raised.value


@BOTH_CALLS
async def test_the_container_gets_the_body_and_only_sagemakers_headers(behind_runtime, operation):
    seen = await behind_runtime(answering())
    content_type = "multipart/form-data; boundary=AbC"
    body = bytes(range(256))
    await call(
        seen.url, operation, Body=body, ContentType=content_type, CustomAttributes="route=/x"
    )
    [(headers, received)] = seen.requests
    assert received == body
    assert {name: value for name, value in headers.items() if name != "Host"} == {
        "Content-Type": content_type,
        "Content-Length": "256",
        "Connection": "close",
        "X-Amzn-SageMaker-Custom-Attributes": "route=/x",
    }


async def test_the_caller_gets_only_sagemakers_headers(behind_runtime):
    attributes = {"X-Amzn-SageMaker-Custom-Attributes": "id=7", "X-Request-Id": "7"}
    seen = await behind_runtime(answering(b"RIFF", content_type="audio/wav", headers=attributes))
    response = await call(seen.url, Accept="audio/wav")
    assert seen.requests[0][0]["Accept"] == "audio/wav"
    assert await asyncio.to_thread(response["Body"].read) == b"RIFF"
    assert (response["ContentType"], response["CustomAttributes"]) == ("audio/wav", "id=7")
    assert "x-request-id" not in response["ResponseMetadata"]["HTTPHeaders"]


@BOTH_CALLS
@pytest.mark.parametrize("status", [307, 400, 429, 503])
async def test_a_failure_is_one_model_error_with_its_status(behind_runtime, operation, status):
    headers = {"Retry-After": "1", "Location": "/invocations"}
    seen = await behind_runtime(answering("é".encode() * 9000, status=status, headers=headers))
    error = await refusal(seen.url, operation)
    assert type(error).__name__ == "ModelError"
    assert error.response["OriginalStatusCode"] == status
    assert error.response["OriginalMessage"] == "é" * 2048
    assert error.response["ResponseMetadata"]["HTTPStatusCode"] == 424
    assert "retry-after" not in error.response["ResponseMetadata"]["HTTPHeaders"]
    assert len(seen.requests) == 1


@BOTH_CALLS
async def test_limits_on_a_request(behind_runtime, operation):
    seen = await behind_runtime(answering())
    await call(seen.url, operation, Body=bytes(6_291_456), CustomAttributes="a" * 1024)
    for excess in ({"Body": bytes(6_291_457)}, {"CustomAttributes": "a" * 1025}):
        assert type(await refusal(seen.url, operation, **excess)).__name__ == "ValidationError"
    assert len(seen.requests) == 1


async def test_an_oversized_answer_is_refused(behind_runtime):
    seen = await behind_runtime(answering(bytes(11)), limits=Limits(body_bytes=10))
    assert "over 10 bytes" in str(await refusal(seen.url))


@BOTH_CALLS
async def test_a_slow_container_times_out(behind_runtime, operation):
    seen = await behind_runtime(hang, limits=Limits(invoke_seconds=0.05, stream_seconds=0.05))
    error = await refusal(seen.url, operation)
    assert error.response["OriginalStatusCode"] == 0
    assert "timed out" in str(error)


@BOTH_CALLS
async def test_an_absent_container_is_named(aiohttp_server, operation):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        target = f"http://127.0.0.1:{unused.getsockname()[1]}"
        runtime = await aiohttp_server(runtime_app(target))
        error = await refusal(str(runtime.make_url("")), operation)
    assert f"Nothing answers at {target}" in str(error)


async def test_a_cut_answer_is_no_success(behind_runtime):
    seen = await behind_runtime(streaming(b"{", then=drop))
    assert "without a whole answer" in str(await refusal(seen.url))


async def test_parts_arrive_before_the_end_and_hanging_up_reaches_the_container(behind_runtime):
    seen = await behind_runtime(streaming(b"first", then=hang))
    response = await stream(seen.url)
    assert (response["ContentType"], response["CustomAttributes"]) == ("text/event-stream", "a=b")
    event = await asyncio.to_thread(next, iter(response["Body"]))
    assert event == {"PayloadPart": {"Bytes": b"first"}}
    response["Body"].close()
    await seen.left.wait()


@pytest.mark.parametrize("seed", [None, 0])
async def test_a_dropped_stream_raises_after_its_last_byte(behind_runtime, seed):
    seen = await behind_runtime(streaming(b"first", b"second", then=drop), scramble_seed=seed)
    parts = []
    with pytest.raises(EventStreamError, match=r"ModelStreamError.*StreamBroken"):
        await collect(await stream(seen.url), parts)
    assert b"".join(parts) == b"firstsecond"


async def test_an_endless_stream_times_out(behind_runtime):
    seen = await behind_runtime(streaming(b"first", then=hang), limits=Limits(stream_seconds=1))
    with pytest.raises(EventStreamError, match="ModelInvocationTimeExceeded"):
        await collect(await stream(seen.url), [])


async def test_scrambled_parts_split_characters_and_merge_events(behind_runtime):
    chunks = [b'data: {"content": "plain"}\n\n'] * 100 + [
        'data: {"content": "é"}\n\n'.encode()
    ] * 20
    seen = await behind_runtime(streaming(*chunks), scramble_seed=0)
    parts = await collect(await stream(seen.url), [])
    assert b"".join(parts) == b"".join(chunks)
    assert any(part.endswith(b"\xc3") for part in parts)
    assert any(part.count(b"data:") > 1 for part in parts)
