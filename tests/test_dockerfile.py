from pathlib import Path

from llama_supervisor.binary.build import PINNED_COMMIT
from llama_supervisor.binary.find import ESTIMATOR, NAME

DOCKERFILE = Path(__file__).parents[1] / "docker/Dockerfile"


def test_the_image_and_engine_build_compile_the_same_commit():
    assert f"ARG LLAMA_CPP_REF={PINNED_COMMIT}\n" in DOCKERFILE.read_text()


def test_the_image_compiles_the_estimator_beside_the_engine():
    assert f"--target {NAME} {ESTIMATOR} " in DOCKERFILE.read_text()
