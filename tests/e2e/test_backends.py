"""Chat, embeddings, reranking and speech, all real, under one gateway with a key."""

import array
import io
import json
import os
import signal
import socket
import threading
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from llama_gateway.api.body import multipart, upload
from tests.support.backends import backends_config
from tests.support.gateway import free_port, running_gateway, wait_for
from tests.support.real_models import chat_model
from tests.support.streams import finish

KEY = {"Authorization": "Bearer front-key"}
FILM = bytes(range(256)) * 4000 + b"\n\n:\n"


class StandIn(BaseHTTPRequestHandler):
    """An image and video server: it tells what it was sent, or sends a film."""

    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        told = {"path": self.path, "headers": dict(self.headers), "body": sent.decode()}
        is_film = self.path.endswith("/sync")
        self.send_response(200)
        self.send_header("Content-Type", "video/mp4" if is_film else "application/json")
        self.end_headers()
        self.wfile.write(FILM if is_film else json.dumps(told).encode())

    do_GET = do_POST


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = backends_config(tmp_path_factory.mktemp("config"))
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever).start()
        config.write_text(f"""{config.read_text()}
[backends.pictures]
url = "http://127.0.0.1:{server.server_port}/base"
api_key_env = "PICTURES_KEY"
routes = ["/v1/images/generations", "/v1/videos", "/v1/videos/sync"]
form_routes = ["/paint"]

[backends.sketches]
url = "http://127.0.0.1:{server.server_port}"
form_routes = ["/sketch"]
defaults = {{ size = "64x64", steps = 4 }}

[backends.absent]
url = "http://127.0.0.1:{free_port()}"
routes = ["/v1/audio/generate"]
""")
        env = {"LLAMA_GATEWAY_CONFIG": str(config), "PICTURES_KEY": "back-key"}
        arguments = ("-c", 512, "-np", 1, "-t", 1, "--alias", "chat", "--api-key", "front-key")
        try:
            with running_gateway(chat_model(), *arguments, env=env) as running:
                yield running
        finally:
            server.shutdown()


def invoke(gateway, body, route=None):
    attributes = {"X-Amzn-SageMaker-Custom-Attributes": f"route={route}"} if route else {}
    return gateway.post("/invocations", body, KEY | attributes)


def test_each_shape_reaches_its_own_model(gateway):
    assert invoke(gateway, {"prompt": "Hi", "max_tokens": 1}).json()["model"] == "chat"
    assert len(invoke(gateway, {"input": "Hi"}).json()["data"][0]["embedding"]) == 384
    ranking = {"query": "What do cats eat?", "documents": ["Oslo is cold.", "Cats eat fish."]}
    assert invoke(gateway, ranking).json()["results"][0]["index"] == 1
    page = gateway.get("/metrics", KEY).body.decode()
    assert 'llama_gateway_prompt_tokens_total{backend="embeddings"} 3.0' in page


def test_all_backends_are_listed(gateway):
    names = [model["id"] for model in gateway.get("/v1/models", KEY).json()["data"]]
    assert names == ["chat", "embedder", "ranker", "speech", "pictures", "sketches", "absent"]


def test_speech_is_a_real_wav_and_survives_its_backends_death(gateway):
    children = psutil.Process(gateway.process.pid).children()
    (piper,) = (child for child in children if "piper_server.py" in child.cmdline())
    os.kill(piper.pid, signal.SIGKILL)
    wait_for(lambda: gateway.ping() == 503, "/ping to miss the backend")
    answer = invoke(gateway, {"input": "Hello, how are you?"}, "/v1/audio/speech")
    assert (answer.status, answer.headers["Content-Type"]) == (200, "audio/wav")
    with wave.open(io.BytesIO(answer.body)) as wav:
        samples = array.array("h", wav.readframes(wav.getnframes()))
        assert 0.5 < len(samples) / wav.getframerate() < 5 and max(samples) > 5000
    assert gateway.ping() == 200


def test_a_url_gets_its_own_key_and_never_the_callers(gateway):
    told = invoke(gateway, {"prompt": "an apple"}, "/v1/images/generations").json()
    assert (told["path"], told["body"]) == ("/base/v1/images/generations", '{"prompt": "an apple"}')
    assert told["headers"]["Authorization"] == "Bearer back-key"
    assert gateway.get("/v1/videos/job-1", KEY).json()["path"] == "/base/v1/videos/job-1"
    assert gateway.get("/v1/videos/job-1").status == 401
    assert gateway.post("/v1/images/generations", {"prompt": "x"}).status == 401


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/audio/speech", "/v1/videos/job-1"])
def test_a_preflight_needs_no_key_and_reaches_no_further_backend(gateway, path):
    origin = "http://localhost:3000"
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    answer = gateway.request("OPTIONS", path, None, headers)
    assert (answer.status, answer.body) == (200, b"")
    assert answer.headers["Access-Control-Allow-Origin"] == origin


def test_form_routes_get_multipart_and_binary_answers_come_back_untouched(gateway):
    told = invoke(gateway, {"prompt": "a dog"}, "/paint").json()
    assert told["headers"]["Content-Type"].startswith("multipart/form-data; boundary=")
    assert invoke(gateway, {"prompt": "a dog"}, "/v1/videos/sync").body == FILM


def test_an_unreachable_url_is_named_and_leaves_ping_alone(gateway):
    answer = invoke(gateway, {"input": "rain"}, "/v1/audio/generate")
    assert answer.status == 502 and "'absent'" in answer.json()["error"]["message"]
    assert gateway.ping() == 200


def test_a_url_streams_json_lines_and_is_timed_out_when_it_hangs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        (config := tmp_path / "a.toml").write_text(f'[backends.a]\nurl = "{url}"\nroutes = "/a"')
        env = {"LLAMA_GATEWAY_CONFIG": str(config), "LLAMA_GATEWAY_STALL_TIMEOUT": "0.2"}
        with running_gateway(chat_model(), "-c", 256, "-np", 1, env=env) as gateway:
            connection = gateway.send("POST", "/a", {})
            with server.accept()[0] as backend:
                backend.sendall(
                    b"HTTP/1.1 200 OK\r\nContent-Type: application/x-ndjson\r\n\r\n{}\n"
                )
                stream = finish(connection)
    assert stream.raw.startswith(b'{}\n{"error":') and b"backend_stalled" in stream.raw
    assert not stream.whole


def test_an_uploaded_form_gains_the_defaults_that_it_lacks(gateway):
    parts = [multipart.Part("steps", b"9"), multipart.Part("image", b"dots", "é.png", "image/png")]
    form, content_type = multipart.build(parts)
    told = gateway.post("/sketch", form, KEY | {"Content-Type": content_type}).json()
    sent = list(upload.split(told["body"].encode(), told["headers"]["Content-Type"]))
    assert [each[:2] for each in sent] == [("steps", b"9"), ("image", b"dots"), ("size", b"64x64")]
    assert sent[1] == parts[1]
