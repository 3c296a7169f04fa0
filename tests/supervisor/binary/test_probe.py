import psutil
import pytest

from llama_supervisor.binary.devices import read_gpus, used_by_default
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


@pytest.mark.parametrize("first", ["", GPU + TUNED], ids=["nothing", "a GPU's free memory"])
def test_what_may_be_different_next_time_is_asked_again(tmp_path, first):
    path = write_engine(tmp_path / "llama-server", first)
    probe_engine(path, {}, None)
    (tmp_path / "start.txt").write_text(GPU.replace("22290", "1000") + TUNED)
    assert [gpu.free >> 20 for gpu in probe_engine(path, {}, None).gpus] == [1000]


def test_an_engine_that_logs_late_is_waited_for_and_then_stopped(tmp_path):
    path = write_engine(tmp_path / "llama-server", TUNED)
    late = 'echo $$ > pid; (/bin/sleep 0.2; /bin/cat start.txt) & read _ < "$OLDPWD/$2";'
    path.write_text(path.read_text().replace("/bin/cat start.txt >&2;", late))
    assert "AVX2" in probe_engine(path, {}, None).features
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(
    ("listed", "used", "integrated"),
    [
        ("CUDA0=NVIDIA L4;Vulkan0=NVIDIA L4", "CUDA0", False),
        ("CUDA0=Tesla T4;CUDA1=Tesla T4;Vulkan0=Tesla T4;Vulkan1=Tesla T4", "CUDA0 CUDA1", False),
        ("ROCm0=Radeon RX 7900;Vulkan0=Radeon RX 7900 (RADV NAVI31)", "ROCm0", False),
        ("Vulkan0=Intel(R) UHD Graphics 630 (CFL GT2);Vulkan1=NVIDIA RTX A2000", "Vulkan1", False),
        ("Vulkan0=Intel(R) Arc(tm) A770 Graphics (DG2)", "Vulkan0", False),
        ("Vulkan0=Intel(R) Arc(tm) Graphics (MTL)", "Vulkan0", True),
        ("Vulkan0=AMD Radeon 780M (RADV PHOENIX)", "Vulkan0", True),
        ("MTL0=Apple M2", "MTL0", True),
        ("CUDA0=NVIDIA GB10", "CUDA0", True),
    ],
)
def test_each_card_counts_once_and_an_integrated_gpu_only_alone(listed, used, integrated):
    devices = (each.split("=") for each in listed.split(";"))
    log = "".join(f"I   - {name:8}: {text} (8000 MiB, 7000 MiB free)\n" for name, text in devices)
    gpus = used_by_default(read_gpus(log))
    assert [gpu.name for gpu in gpus] == used.split()
    assert gpus[0].integrated == integrated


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
