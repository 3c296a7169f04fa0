import pytest

from llama_supervisor.binary.gpu import Nvidia
from llama_supervisor.binary.probe import hardware_warnings, probe_engine, read_engine
from llama_supervisor.errors import StartupError
from tests.supervisor.support import GPU, HELP, OLD_DRIVER, PLAIN, TUNED, write_engine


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
    found = hardware_warnings(engine, {"avx", "avx2"}, Nvidia("535.1", None) if has_gpu else None)
    assert len(found) == bool(expected)
    assert all(part in found[0] for part in expected)
