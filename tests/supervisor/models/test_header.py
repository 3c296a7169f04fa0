import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_supervisor.models.header import BLOCKS, HeaderError, leading_metadata, parse_header
from tests.supervisor.models.samples import write_gguf
from tests.support.conversions import finish

INTEGERS = st.integers(-(2**31), 2**31 - 1)
VALUES = st.dictionaries(
    st.text(min_size=1).map("x.".__add__),
    st.booleans()
    | INTEGERS
    | st.floats(width=32, allow_nan=False, allow_infinity=False)
    | st.text()
    | st.lists(INTEGERS, min_size=1),
    max_size=6,
)


def written(values):
    with tempfile.TemporaryDirectory() as folder:
        return write_gguf(Path(folder, "m.gguf"), values=values).read_bytes()


@cache
def sample():
    return written({"tokenizer.ggml.tokens": ["a", "bc", "é"], "scores": [0.5] * 2000})


@given(VALUES)
def test_reads_what_the_gguf_package_wrote(values):
    data = written(values)
    header = parse_header(data)
    assert values.items() <= header.metadata.items()
    assert (header.tensors, header.expected_size) == ({"a", "b", "c"}, len(data))


def test_long_arrays_are_left_out_but_the_vocabulary_is_counted():
    assert parse_header(sample()).metadata == {
        "general.architecture": "llama",
        "llama.embedding_length": 64,
        "llama.vocab_size": 3,
    }


@given(st.data())
def test_no_cut_passes_for_a_whole_file(data):
    start = sample()[: data.draw(st.integers(4, len(sample()) - 1))]
    with suppress(HeaderError):
        assert parse_header(start).expected_size > len(start)
    assert leading_metadata(start).items() <= parse_header(sample()).metadata.items()


@given(st.integers(4, 250) | st.integers(8100, 8400), st.binary(min_size=1, max_size=12))
def test_damage_raises_only_the_header_error(position, junk):
    damaged = sample()[:position] + junk + sample()[position + len(junk) :]
    with suppress(HeaderError):
        assert parse_header(damaged).expected_size >= 24
    assert isinstance(leading_metadata(damaged), dict)


@pytest.mark.parametrize(
    ("version", "cause"), [(b"\1\0\0\0", "version 1"), (b"\0\0\0\3", "big-endian")]
)
def test_other_forms_are_named(version, cause):
    with pytest.raises(HeaderError, match=cause):
        parse_header(b"GGUF" + version + sample()[8:])


def test_block_sizes_agree_with_the_gguf_package():
    q2_0 = {42: (64, 2 + 64 // 4)}  # The pinned engine has this type, and the package not yet.
    known = q2_0 | gguf.GGML_QUANT_SIZES
    assert {kind: known[kind] for kind in BLOCKS} == BLOCKS
    assert q2_0.keys() <= BLOCKS.keys()


def test_the_size_follows_the_quantization_and_the_alignment(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(256)
    q6_k = gguf.GGMLQuantizationType.Q6_K
    writer.add_tensor("a", np.zeros((3, 210), np.uint8), raw_dtype=q6_k)
    finish(writer)
    assert parse_header((tmp_path / "m.gguf").read_bytes()).expected_size == 256 + 3 * 210
