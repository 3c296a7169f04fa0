import asyncio
import json
import socket
import subprocess
import sys

import pytest

from llama_gateway.tools.sagemaker.cli import main
from llama_supervisor.errors import StartupError
from tests.gateway.tools.sagemaker.containers import answering, drop, hang, streaming
from tests.support.gateway import COMMAND

TOKEN = 'data: {"choices": [{"delta": {"content": "café"}}]}\n\n'.encode()


async def invoke(url, *arguments):
    return await asyncio.to_thread(main, ["invoke", "any", *arguments, "--endpoint-url", url])


async def test_a_prompt_streams(behind_runtime, capsys):
    seen = await behind_runtime(streaming(TOKEN, TOKEN, b"data: [DONE]\n\n"), scramble_seed=1)
    assert await invoke(seen.url, "--max-tokens", "5", "Hi") == 0
    assert capsys.readouterr().out == "cafécafé\n"
    messages = [{"role": "user", "content": "Hi"}]
    assert json.loads(seen.requests[0][1]) == {
        "messages": messages,
        "stream": True,
        "max_tokens": 5,
    }


async def test_a_token_is_printed_while_the_stream_is_open(behind_runtime):
    seen = await behind_runtime(streaming(TOKEN, then=hang))
    arguments = ["sagemaker", "invoke", "any", "Hi", "--endpoint-url", seen.url]
    process = await asyncio.create_subprocess_exec(COMMAND, *arguments, stdout=-1)
    try:
        assert await process.stdout.readexactly(5) == "café".encode()
    finally:
        process.terminate()
        await process.wait()


async def test_a_file_goes_and_comes_back_as_bytes(behind_runtime, capsysbinary, tmp_path):
    seen = await behind_runtime(answering(b"\xff\x00"))
    (tmp_path / "page.png").write_bytes(b"\x89PNG")
    await invoke(seen.url, "--body", str(tmp_path / "page.png"), "--route", "/x")
    assert capsysbinary.readouterr().out == b"\xff\x00"
    [(headers, body)] = seen.requests
    assert (headers["Content-Type"], body) == ("image/png", b"\x89PNG")
    assert headers["X-Amzn-SageMaker-Custom-Attributes"] == "route=/x"


@pytest.mark.parametrize(
    ("container", "message"),
    [
        (answering(b'{"error": {"message": "Full."}}', status=429), "answered 429: Full.$"),
        (answering(b"<html>", status=502), "answered 502: <html>"),
        (streaming(TOKEN), "incomplete: The stream ended before"),
        (streaming(TOKEN, then=drop), "incomplete: .*StreamBroken"),
        (streaming(b'data: {"error": {"message": "Died."}}\n\n', then=drop), "incomplete: Died.$"),
    ],
)
async def test_failures_are_explained(behind_runtime, container, message):
    seen = await behind_runtime(container)
    with pytest.raises(StartupError, match=message):
        await invoke(seen.url, "Hi")


def test_without_boto3_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(StartupError, match=r"\[aws\]"):
        main(["invoke", "any", "Hi"])


def test_the_local_runtime_needs_no_boto3():
    check = "import sys, llama_gateway.tools.sagemaker.cli; sys.exit('botocore' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", check]) == 0


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"absent\.json: No such file"):
        main(["invoke", "any", "--body", str(tmp_path / "absent.json")])


def test_a_busy_port_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as busy,
        pytest.raises(StartupError, match="in use"),
    ):
        main(["local", "--port", str(busy.getsockname()[1])])


@pytest.mark.parametrize(
    "arguments",
    [
        ["local", "--target", "127.0.0.1:8080"],
        ["local", "--target", "http://127.0.0.1:port"],
        ["local", "--port", "70000"],
        ["invoke", "any"],
        ["invoke", "any", "--body", "-", "--max-tokens", "5"],
        ["invoke", "any", "Hi", "--body", "-"],
    ],
)
def test_bad_arguments_get_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: llama-gateway sagemaker" in capsys.readouterr().err
