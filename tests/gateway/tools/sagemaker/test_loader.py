"""What the local Runtime asks of a container that has the /models and /adapters routes."""

import asyncio
import io
import tarfile
from pathlib import Path

import pytest
from aiohttp import web

from llama_gateway.tools.sagemaker.local import Hosting, Limits, runtime_app
from tests.gateway.tools.sagemaker.containers import answering
from tests.gateway.tools.sagemaker.test_local import BOTH_CALLS, call, refusal


class Container:
    """It has room for two, and answers with the name of the folder that was loaded."""

    def __init__(self):
        self.loaded, self.loads, self.may_load = {}, [], asyncio.Event()
        self.may_load.set()
        self.app = web.Application()
        self.app.router.add_route("*", "/{kind}{rest:.*}", self.handle)

    async def handle(self, request):
        kind, name, *_ = [*request.path.split("/")[1:], ""]
        if kind == "invocations":
            name = request.headers.get("X-Amzn-SageMaker-Adapter-Identifier")
            if name is None:
                return web.Response(text="base")
        elif not name:
            fields = await request.json() if kind == "models" else request.query
            return await self.load(*list(fields.values())[:2])
        if name not in self.loaded:
            return web.Response(status=404)
        folder = self.loaded.pop(name) if request.method == "DELETE" else self.loaded[name]
        return web.Response(text=folder)

    async def load(self, name, folder):
        await self.may_load.wait()
        if len(self.loaded) == 2:
            return web.Response(status=507)
        if not (marker := Path(folder, "name")).exists():
            return web.Response(status=400, text="It holds no model.")
        self.loaded[name] = marker.read_text()
        self.loads.append(self.loaded[name])
        return web.Response()


@pytest.fixture
def prefix(tmp_path):
    for name in ("a", "b", "c", "empty"):
        (tmp_path / name).mkdir()
    for name in "abc":
        (tmp_path / name / "name").write_text(name)
    with tarfile.open(tmp_path / "c.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "c", ".")
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "c.tar.gz").read_bytes()[:40])
    with tarfile.open(tmp_path / "escapes.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    return tmp_path


@pytest.fixture
def start(aiohttp_server):
    async def start(hosting, **options):
        container = Container()
        target = str((await aiohttp_server(container.app)).make_url("/"))
        runtime = await aiohttp_server(runtime_app(target, hosting=hosting, **options))
        return container, str(runtime.make_url(""))

    return start


async def answer(url, **parameters):
    return (await asyncio.to_thread((await call(url, **parameters))["Body"].read)).decode()


@pytest.mark.parametrize("field", ["TargetModel", "InferenceComponentName"])
async def test_the_least_recently_used_makes_room_and_a_lost_one_returns(start, prefix, field):
    sources = {"a": "a", "b": "b", "c": "c.tar.gz"}
    adapters = {name: prefix / source for name, source in sources.items()}
    is_models = field == "TargetModel"
    container, url = await start(Hosting(prefix) if is_models else Hosting(adapters=adapters))
    for name in "abacab":
        assert await answer(url, **{field: sources[name] if is_models else name}) == name
    assert container.loads == list("abcb")
    container.loaded.clear()
    assert await answer(url, **{field: "a"}) == "a"


async def test_a_slow_load_is_not_ready_and_goes_on(start, prefix):
    container, url = await start(Hosting(prefix), limits=Limits(invoke_seconds=0.5))
    container.may_load.clear()
    assert type(await refusal(url, TargetModel="a")).__name__ == "ModelNotReadyException"
    container.may_load.set()
    assert (await answer(url, TargetModel="a"), container.loads) == ("a", ["a"])


@pytest.mark.parametrize(
    ("target", "kind", "words"),
    [
        (None, "ValidationError", "TargetModel is required"),
        ("absent", "ValidationError", "Could not find model data"),
        ("a/../..", "ValidationError", "Could not find model data"),
        ("x" * 1000, "ValidationError", "Could not find model data"),
        ("empty", "ModelError", "It holds no model"),
        ("cut.tar.gz", "ModelError", "cannot be unpacked"),
        ("escapes.tar.gz", "ModelError", "cannot be unpacked"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_model_that_cannot_be_loaded_says_why(start, prefix, target, kind, words):
    _, url = await start(Hosting(prefix))
    error = await refusal(url, **{"TargetModel": target} if target else {})
    assert (type(error).__name__, words in str(error)) == (kind, True)
    assert not [*prefix.glob(".*"), *prefix.glob("escaped")]


async def test_a_container_that_lacks_the_mode_is_told_its_setting(aiohttp_server, prefix):
    target = str((await aiohttp_server(web.Application())).make_url("/"))
    runtime = await aiohttp_server(runtime_app(target, hosting=Hosting(prefix)))
    error = await refusal(str(runtime.make_url("")), TargetModel="a")
    assert f"see {prefix}/a at that path, and have SAGEMAKER_MULTI_MODEL=true" in str(error)


async def test_target_model_is_refused_where_there_is_one_model(aiohttp_server):
    target = str((await aiohttp_server(Container().app)).make_url("/"))
    runtime = await aiohttp_server(runtime_app(target))
    error = await refusal(str(runtime.make_url("")), TargetModel="a")
    assert "Start this one with --models" in str(error)


@BOTH_CALLS
async def test_only_declared_components_exist(start, prefix, operation):
    container, url = await start(Hosting(adapters={"a": prefix / "a"}))
    await call(url, operation, InferenceComponentName="base")
    assert container.loads == []
    await call(url, operation, InferenceComponentName="a")
    assert container.loads == ["a"]
    assert "base, a" in str(await refusal(url, operation, InferenceComponentName="typo"))


async def test_what_a_stream_cannot_do(start, prefix):
    stream = "invoke_endpoint_with_response_stream"
    assert "cannot stream" in str(await refusal((await start(Hosting(prefix)))[1], stream))
    _, url = await start(Hosting())
    assert "cannot open" in str(await refusal(url, stream, SessionId="NEW_SESSION"))


async def test_a_session_may_be_announced_as_in_awss_guide(behind_runtime):
    opened = "abc; Expires=2030-01-01T00:00:00Z"
    seen = await behind_runtime(answering(headers={"X-Amzn-SageMaker-Session-Id": opened}))
    assert (await call(seen.url, SessionId="NEW_SESSION"))["NewSessionId"] == opened
    assert "before ';'" in str(await refusal(seen.url, SessionId=opened))
