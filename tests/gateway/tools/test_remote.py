import argparse

import pytest
from aiohttp import web

from llama_gateway.tools import remote
from llama_gateway.tools.sagemaker.local import runtime_app
from llama_supervisor.errors import StartupError
from tests.support.gateway import free_port


def parse(*arguments, url="--url"):
    parser = argparse.ArgumentParser()
    remote.add_arguments(parser, url)
    return parser.parse_args(arguments)


@pytest.fixture
async def container(aiohttp_server):
    async def answer(request):
        if await request.read() == b"busy":
            error = {"error": {"message": "Retry later."}}
            return web.json_response(error, status=429, headers={"Retry-After": "3"})
        if request.headers.get("Authorization") == "Bearer wrong":
            return web.Response(status=401)
        route = request.headers.get("X-Amzn-SageMaker-Custom-Attributes", f"route={request.path}")
        return web.Response(text=f"{route} {request.content_type}")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    return str((await aiohttp_server(app)).make_url(""))


@pytest.mark.parametrize("through_sagemaker", [False, True])
async def test_a_url_and_an_endpoint_answer_alike(container, aiohttp_server, through_sagemaker):
    options = parse("--url", container)
    if through_sagemaker:
        runtime = await aiohttp_server(runtime_app(container))
        options = parse("--endpoint", "mine", "--endpoint-url", str(runtime.make_url("")))
    async with remote.connect(options) as server:
        assert (await server.get("/status.json")).body.startswith(b"route=/status.json ")
        assert (await server.invoke(b"x", "image/png")).body == b"route=/invocations image/png"
        busy = await server.invoke(b"busy")
    assert (busy.status, busy.problem) == (429, "Retry later.")
    assert busy.retry_after == (0 if through_sagemaker else 3)


@pytest.mark.parametrize("how", [["--url"], ["--endpoint", "mine", "--endpoint-url"]])
async def test_a_closed_port_is_no_answer(how):
    async with remote.connect(parse(*how, f"http://127.0.0.1:{free_port()}")) as server:
        with pytest.raises(remote.NoAnswerError):
            await server.invoke(b"{}")


async def test_a_wrong_key_names_the_remedy(container, monkeypatch):
    monkeypatch.setenv("LLAMA_API_KEY", "wrong")
    async with remote.connect(parse(container, url="url")) as server:
        with pytest.raises(StartupError, match="--api-key"):
            await server.get("/status.json")


@pytest.mark.parametrize(
    "ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions", "/invocations", "/status#x"]
)
def test_pasted_urls_mean_the_gateway(ending):
    assert parse("--url", f"localhost:8080/prefix{ending}").url == "http://localhost:8080/prefix"
