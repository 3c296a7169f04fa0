"""A cache that the first release filled still serves, with nothing fetched or converted again."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.compat import caches
from tests.compat.program import Program, engine_command
from tests.compat.record import CACHE
from tests.support.model_stores import running_hub
from tests.support.real_models import chat_model

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or shutil.which("nvidia-smi") is not None,
    reason="the cache was recorded on Linux without a GPU, and holds the engine for that",
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    engine = engine_command(Program().run("plan", chat_model()))[0]
    caches.rebuild(json.loads(CACHE.read_text()), folder, engine)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def hub():
    """It lists the commits that the release saw, but its files would be of no use."""
    with running_hub() as running:
        for repo, names in caches.REPOSITORIES.items():
            running.publish(repo, dict.fromkeys(names, b""))
        yield running


@pytest.fixture
def env(root, hub):
    """Once the test is over, this checks that nothing was downloaded or converted."""

    def large_files():
        found = ((path, path.lstat()) for path in root.rglob("*"))
        return {path: (s.st_ino, s.st_mtime_ns) for path, s in found if s.st_size > 2**20}

    before = large_files()
    yield caches.environ(root, hub) | caches.without_network()
    assert (hub.downloads, large_files()) == ([], before)


@pytest.mark.parametrize("repo", caches.REPOSITORIES)
def test_it_serves_offline(env, repo):
    env |= {"HF_HUB_OFFLINE": "1", "HF_MODEL_ID": repo}
    with Program().serve("--ctx-size", 256, "--parallel", 1, "--threads", 1, env=env) as gateway:
        body = {"prompt": "1, 2, 3,", "max_tokens": 3, "temperature": 0}
        answer = gateway.post("/invocations", body).json()
    assert (answer["model"], answer["choices"][0]["text"]) == (repo, " 4,")


@pytest.mark.parametrize("outage", [None, "503"])
@pytest.mark.parametrize("repo", caches.REPOSITORIES)
def test_it_is_used_whether_or_not_the_hub_answers(root, hub, env, repo, outage):
    hub.outage = outage
    command = engine_command(Program().run("plan", env=env | {"SM_LLAMA_CPP_HF_REPO": repo}))
    engine, model = command[0], command[command.index("--model") + 1]
    assert Path(engine).is_relative_to(root) and Path(model).is_relative_to(root)


def test_its_engine_is_not_installed_again(root, env):
    done = Program().run("engine", "install", env=env)
    assert done.returncode == 0, done.stderr
    assert [Path(done.stdout.strip())] == list(root.glob("*/engines/*/bin/llama-server"))
