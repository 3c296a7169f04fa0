import pytest

from llama_supervisor.process.exits import explain_exit


@pytest.mark.parametrize(
    ("code", "lines", "memory"),
    [(-9, "", True), (137, "", True), (-6, "CUDA error: out of memory", True), (-11, "", False)],
)
def test_running_out_of_memory_is_named_with_its_remedy(code, lines, memory):
    assert ("SM_LLAMA_CPP_CTX_SIZE" in explain_exit(code, lines)) is memory
