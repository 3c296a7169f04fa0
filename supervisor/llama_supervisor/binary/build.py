"""Compile llama-server for this machine. Later starts prefer the result."""

import hashlib
import logging
import os
import re
import shutil
import time
from pathlib import Path

from llama_supervisor import leases
from llama_supervisor.binary.find import ESTIMATOR, NAME, built_engine_path
from llama_supervisor.binary.gpu import find_nvidia
from llama_supervisor.cache import locked
from llama_supervisor.errors import StartupError
from llama_supervisor.flags.sources import hub_is_offline
from llama_supervisor.machine import read_machine
from llama_supervisor.source import PINNED_COMMIT, fetch_source
from llama_supervisor.steps import run_step

log = logging.getLogger(__name__)

# These are compiled beside the engine, if the source tree has the folder.
_TOOLS = {
    ESTIMATOR: "tools/fit-params",
    "llama-quantize": "tools/quantize",
    "llama-batched-bench": "tools/batched-bench",  # It measures the most that the engine can do.
}
_WITHOUT_REF = (
    "--ref takes a tag, a branch or a full commit hash. Without a network, use --source DIR."
)
_MEMORY_PER_JOB = 1536 << 20  # the largest source files take about this much to compile
_PROGRESS_SECONDS = 10
_PROGRESS = re.compile(r"\[ *(\d+/\d+|\d+%)\]")  # Ninja prints [3/250] and make prints [ 12%]
_CUDA_ARCH = re.compile(r"native|all|all-major|\d{2,3}[af]?(-real|-virtual)?")
_NVCC = "/usr/local/cuda/bin/nvcc"


def build_engine(ref: str | None, source: Path | None, cuda_arch: str | None) -> Path:
    """Build `source`, or else `ref` of llama.cpp's repository. An interrupted build resumes."""
    ref = ref or PINNED_COMMIT
    if source and not (source / "ggml/CMakeLists.txt").is_file():
        raise StartupError(f"--source {source} is not a llama.cpp source tree: it has no ggml/.")
    options = cmake_options(cuda_arch)
    _require_tools(git=source is None, cuda=cuda_arch is not None)
    if cuda_arch is None and find_nvidia(os.environ):
        log.warning("This build will not use the GPU. For one that does, add --cuda-arch native.")

    target = built_engine_path()
    work = _work_folder(target, source.resolve() if source else ref, options)
    leases.hold(target)
    with locked(target):
        work.mkdir(exist_ok=True)
        tree = source.resolve() if source else work / "source"
        if not source:
            fetch_source(ref, tree, _WITHOUT_REF)
        binary = _compile(tree, (work / "build").resolve(), options)
        _run(f"Running the new {NAME}", [binary, "--version"])
        for tool in _TOOLS:  # Another build's tool may not fit this engine.
            target.with_name(tool).unlink(missing_ok=True)
        for program in filter(Path.exists, (binary, *map(binary.with_name, _TOOLS))):
            staged = shutil.copy(program, target.with_suffix(".new"))
            Path(staged).replace(target.with_name(program.name))  # A running one keeps its file.
        for folder in target.parent.glob("work-*"):
            shutil.rmtree(folder)
    log.info("Built %s. Later starts use it, unless LLAMA_GATEWAY_ENGINE names another.", target)
    return target


def cmake_options(cuda_arch: str | None) -> list[str]:
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "GGML_NATIVE": "ON",
        "BUILD_SHARED_LIBS": "OFF",  # one file, which can be moved into place at once
        "LLAMA_BUILD_TESTS": "OFF",
        "LLAMA_BUILD_EXAMPLES": "OFF",
        "LLAMA_BUILD_APP": "OFF",
        # llama.cpp builds its web UI with npm, and failing that downloads one from the Hub.
        "LLAMA_BUILD_UI": "ON",
        "LLAMA_USE_PREBUILT_UI": "OFF" if hub_is_offline(os.environ) else "ON",
    }
    if cuda_arch is not None:
        listed = re.split(r"[;, ]+", cuda_arch.strip().replace("sm_", "").replace(".", ""))
        if not all(map(_CUDA_ARCH.fullmatch, listed)):
            raise StartupError(
                f"--cuda-arch is {cuda_arch!r}. Give compute capabilities, such as '80;86;89', "
                "or native for this machine's GPU."
            )
        options |= {"GGML_CUDA": "ON", "CMAKE_CUDA_ARCHITECTURES": ";".join(listed)}
        if not shutil.which("nvcc") and "CUDACXX" not in os.environ:
            options["CMAKE_CUDA_COMPILER"] = _NVCC
    return [f"-D{name}={value}" for name, value in options.items()]


def _work_folder(target: Path, origin: Path | str, options: list[str]) -> Path:
    """Each source and set of options gets a folder, because CMake cannot reuse another's."""
    key = hashlib.sha256(repr((str(origin), options)).encode()).hexdigest()
    return target.with_name(f"work-{key[:8]}")


def _require_tools(git: bool, cuda: bool) -> None:
    tools = {
        "cmake": ["cmake"],
        "make or ninja": ["make", "ninja"],
        "a C++ compiler": ["c++", "g++", "clang++", os.environ.get("CXX", "c++")],
    }
    if git:
        tools["git"] = ["git"]
    if missing := [name for name, any_of in tools.items() if not any(map(shutil.which, any_of))]:
        raise StartupError(
            f"Building the engine needs {', '.join(missing)}. "
            "On Debian or Ubuntu: apt-get install build-essential cmake git"
        )
    if cuda and not any(map(shutil.which, ("nvcc", os.environ.get("CUDACXX", _NVCC)))):
        raise StartupError("--cuda-arch needs nvcc. Install the CUDA toolkit, or set CUDACXX.")


def _compile(tree: Path, build: Path, options: list[str]) -> Path:
    fresh = not (build / "CMakeCache.txt").exists()
    generator = ["-G", "Ninja"] if fresh and shutil.which("ninja") else []
    machine = read_machine()
    jobs = machine.cores or os.cpu_count() or 1
    if machine.memory:
        jobs = max(1, min(jobs, machine.memory // _MEMORY_PER_JOB))
    log.info("Compiling %s, %d files at a time. This takes several minutes.", tree, jobs)
    if shutil.which("npm"):
        log.info("The count pauses near the end, while npm builds the web UI.")
    _run("Configuring", ["cmake", "-S", tree, "-B", build, *generator, *options])
    targets = [NAME, *(tool for tool, folder in _TOOLS.items() if (tree / folder).is_dir())]
    notes = _run("Compiling", ["cmake", "--build", build, "--target", *targets, "-j", str(jobs)])
    if any("no assets available" in note for note in notes):
        causes = [note for note in notes if re.search("failed|not found|missing", note)]
        log.warning(
            "This engine has no web UI (%s). The API is not affected. To get the UI, install "
            "a current Node.js with npm, and build again with a network.",
            "; ".join(causes[:1] + causes[1:][-1:]) or "llama.cpp found no assets for it",
        )
    return build / "bin" / NAME


def _run(step: str, command: list[str | Path]) -> list[str]:
    """Run one step, logging its progress. Return the build's messages about the web UI."""
    notes = []
    logged = time.monotonic()

    def read(line: str) -> None:
        nonlocal logged
        if "UI: " in line:
            notes.append(line.partition("UI: ")[2].strip())
        if (done := _PROGRESS.match(line)) and time.monotonic() - logged >= _PROGRESS_SECONDS:
            log.info("%s: %s", step, done[1])
            logged = time.monotonic()

    run_step(step, command, read)
    return notes
