import pickle
from itertools import pairwise

import pytest

from llama_supervisor.engine import prepare
from llama_supervisor.engine.describe import describe
from llama_supervisor.engine.gpu import Nvidia
from llama_supervisor.engine.probe import probe_engine, read_engine, shortcomings
from llama_supervisor.engine.types import EngineRequest
from llama_supervisor.errors import StartupError
from llama_supervisor.models.types import ModelFiles
from tests.supervisor.engine.support import HELP, small_model, write_engine

PLAIN = "I system_info: n_threads = 1 (n_threads_batch = 1) / 2 | CPU : SSE3 = 1 | REPACK = 1 |\n"
TUNED = PLAIN.replace("SSE3 = 1", "AVX = 1 | AVX2 = 1")
GPU = "I   - CUDA0   : NVIDIA L4 (22478 MiB, 22290 MiB free)\n"
CPU = "I - BLAS : MKL (0 MiB, 0 MiB free)\nI - CPU : AMD EPYC (24102 MiB, 24102 MiB free)\n"
OLD_DRIVER = "E ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient\n"


@pytest.fixture
def resolved(monkeypatch):
    """The requests for models, each answered without a download."""
    asked = []

    def resolve(request):
        asked.append(request)
        return ModelFiles(small_model() if request.model else None)

    monkeypatch.setattr(prepare, "resolve_models", resolve)
    return asked


@pytest.fixture
def plans(tmp_path, resolved):
    def make(*commands, start_log=TUNED, **environ):
        requests = [
            EngineRequest(f"b{n}", tuple(line.split()), environ, f"/s/{n}.sock", primary=n == 0)
            for n, line in enumerate(commands)
        ]
        engine = write_engine(tmp_path / "llama-server", start_log)
        return pickle.loads(pickle.dumps(prepare.prepare_engines(requests, str(engine))))

    return make


def test_nothing_moves_the_engine_off_its_socket(plans):
    moving = {"LLAMA_ARG_HOST": "::", "LLAMA_ARG_PORT": "1", "SM_LLAMA_CPP_HOST": "::"}
    moving |= {"AIP_MODE": "PREDICTION", "LLAMA_SERVER_ROUTER_PORT": "1"}
    [plan] = plans("m --host 0.0.0.0 --port 80 --metrics=false", KEPT="1", **moving)
    argv = plan.launch.argv
    assert [argv[n + 1] for n, word in enumerate(argv) if word == "--host"] == ["/s/0.sock"]
    assert "--port" not in argv
    assert "--metrics" in argv
    assert plan.launch.env == {"KEPT": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def test_the_users_own_malloc_tuning_wins(plans):
    [plan] = plans("m", GLIBC_TUNABLES="glibc.malloc.hugetlb=0")
    assert plan.launch.env == {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keys_add_up_and_stay_out_of_sight(plans, tmp_path, encoding):
    keys = tmp_path / "keys"
    keys.write_text("# team\r\nsecret,3\r\n\r\n", encoding=encoding)
    line = f"m --api-key secret1,secret2 --api-key-file {keys} --hf-token secret5"
    [plan] = plans(line, LLAMA_API_KEY="secret0\n")
    assert plan.api_keys == ("secret0", "secret1", "secret2", "secret,3")
    assert plan.launch.env["LLAMA_API_KEY"] == 'secret0,secret1,secret2,"secret,3"'
    assert plan.launch.env["HF_TOKEN"] == "secret5"
    assert "secret" not in " ".join(plan.launch.argv) + describe(plan) + repr(plan)


def test_an_empty_key_file_does_not_open_the_endpoint(plans, tmp_path):
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(StartupError, match="holds no API key"):
        plans(f"m --api-key-file {tmp_path / 'keys'}")


def test_a_key_that_no_header_can_carry_is_refused(plans):
    with pytest.raises(StartupError, match="line break"):
        plans("m", SM_LLAMA_CPP_API_KEY="one\ntwo")


def test_further_backends_inherit_no_settings(plans):
    _, further = plans("m", "n", SM_LLAMA_CPP_ALIAS="a", LLAMA_ARG_JINJA="0", LLAMA_API_KEY="k")
    assert not {"a", "--no-jinja"} & set(further.launch.argv)
    assert (set(further.launch.env), further.api_keys) == ({"GLIBC_TUNABLES"}, ())


def test_any_backends_mistake_comes_before_the_first_download(plans, resolved):
    with pytest.raises(StartupError, match="Backend b1: --nonsense"):
        plans("m", "n --nonsense")
    assert resolved == []


def test_a_model_url_gets_a_path_so_that_the_engine_is_no_router(plans):
    url = "https://example.com/a/tiny.gguf?signature=secret"
    [plan] = plans(f"--model-url {url}")
    assert plan.launch.argv[plan.launch.argv.index("--model") + 1].endswith("-tiny.gguf")
    assert plan.launch.env["LLAMA_ARG_MODEL_URL"] == url
    assert "secret" not in describe(plan)


def test_a_local_model_is_not_overwritten_by_a_url(plans, caplog):
    [plan] = plans("m --model-url https://example.com/b.gguf")
    assert "LLAMA_ARG_MODEL_URL" not in plan.launch.env
    assert "--model-url is ignored" in caplog.text


def test_a_gpu_is_used_unless_declined(plans):
    [plan] = plans("m -c 512", start_log=GPU)
    assert "--gpu-layers auto" in describe(plan)
    assert plan.slots == 4
    [plan] = plans("m -c 512 -ngl 0", start_log=GPU)
    assert "--gpu-layers 0" in describe(plan)


@pytest.mark.parametrize(
    ("command", "start_log", "fit"),
    [
        ("m", CPU, "off"),
        ("m -c 512 -np 2", CPU, "off"),
        ("m --fit on", CPU, "on"),
        ("m -np 2", CPU, None),
        ("m -c 512", CPU + GPU, None),
        ("m -c 512", CPU + GPU.replace("CUDA0", "Unheard-of0"), None),
        ("m -c 512", "", None),
    ],
)
def test_fitting_is_skipped_only_where_it_could_change_nothing(plans, command, start_log, fit):
    [plan] = plans(command, start_log=start_log)
    assert dict(pairwise(plan.launch.argv)).get("--fit") == fit


def test_an_engine_is_probed_once_until_it_changes(tmp_path):
    path = write_engine(tmp_path / "llama-server", PLAIN)
    for _ in range(2):
        engine = probe_engine(path, {}, None)
        assert engine.features == {"SSE3", "REPACK"}
        assert "--jinja" in engine.options
    assert (tmp_path / "runs.txt").read_text().split() == ["--help", "--model"]
    write_engine(path, TUNED).write_text(path.read_text() + "\n")
    assert "AVX2" in probe_engine(path, {}, None).features


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("not a program", "Cannot run the engine"),
        ("#!/bin/sh\nkill -ILL $$", "signal 4"),
        ("#!/bin/sh\necho libcuda.so.1: cannot open >&2", "InferenceAmiVersion"),
    ],
)
def test_an_engine_that_cannot_run(tmp_path, script, message):
    path = write_engine(tmp_path / "llama-server")
    path.write_text(script)
    with pytest.raises(StartupError, match=message):
        probe_engine(path, {}, None)


@pytest.mark.parametrize(
    ("start_log", "has_gpu", "expected"),
    [
        (PLAIN, False, ["AVX, AVX2 instructions", "llama-gateway engine build"]),
        (TUNED, False, []),
        ("", False, []),
        (TUNED + GPU, True, []),
        (TUNED, True, ["without CUDA", "--cuda-arch"]),
        (TUNED + OLD_DRIVER, True, ["535.1", "is insufficient", "InferenceAmiVersion"]),
        (TUNED + OLD_DRIVER, False, ["no GPU is visible", "InferenceAmiVersion"]),
    ],
)
def test_unused_hardware_is_reported(tmp_path, start_log, has_gpu, expected):
    engine = read_engine(tmp_path / "llama-server", HELP, start_log)
    found = shortcomings(engine, {"avx", "avx2"}, Nvidia("535.1", None) if has_gpu else None)
    assert len(found) == bool(expected)
    assert all(part in found[0] for part in expected)
