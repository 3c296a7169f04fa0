"""conda-forge's whisper.cpp, and OpenAI's whisper-tiny in its format. Both are cached."""

import asyncio
import json
import re
import struct
import tempfile
from pathlib import Path

import numpy as np
import rattler
from huggingface_hub import hf_hub_download

from llama_supervisor.cache import cache_dir, ensure
from llama_supervisor.models.convert.checkpoint import load_tensor, read_tensors

FILES = ["config.json", "preprocessor_config.json", "vocab.json", "model.safetensors"]
HEADER = """vocab_size max_source_positions d_model encoder_attention_heads encoder_layers
    max_target_positions d_model decoder_attention_heads decoder_layers num_mel_bins"""
RENAMES = [
    (r"^model\.", ""),
    (r"\.layers\.", ".blocks."),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("attn_layer_norm", "attn_ln"),
    ("final_layer_norm", "mlp_ln"),
    (r"^encoder\.layer_norm", "encoder.ln_post"),
    ("layer_norm", "ln"),
    (r"embed_positions\.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
    *{"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out"}.items(),
    *{"fc1": "mlp.0", "fc2": "mlp.2"}.items(),
]


def whisper_programs():
    prefix = cache_dir() / "test-programs" / "whisper.cpp-1.8.3"
    return ensure(prefix, lambda partial: asyncio.run(_install(partial, prefix))) / "bin"


async def _install(partial, prefix):
    machine = rattler.VirtualPackage.detect()
    with tempfile.TemporaryDirectory() as downloads:
        index = rattler.Gateway(cache_dir=downloads)
        records = await rattler.solve(
            ["conda-forge"], ["whisper.cpp ==1.8.3"], gateway=index, virtual_packages=machine
        )
        await rattler.install(
            records, partial, downloads, alternative_target_prefix=prefix, show_progress=False
        )


def whisper_model():
    return ensure(cache_dir() / "test-models" / "whisper-tiny" / "ggml-tiny.bin", _convert)


def _convert(target):
    *texts, weights = (Path(hf_hub_download("openai/whisper-tiny", name)) for name in FILES)
    config, audio, vocabulary = (json.loads(path.read_bytes()) for path in texts)
    filters = np.array(audio["mel_filters"], np.float32)
    # A byte-level vocabulary shows each unprintable byte as a character from U+0100 on.
    hidden = [*range(33), *range(127, 161), 173]
    to_byte = {256 + n: byte for n, byte in enumerate(hidden)}
    with target.open("wb") as out:
        out.write(b"lmgg" + _ints(*map(config.get, HEADER.split()), 1))
        out.write(_ints(*filters.shape) + filters.tobytes() + _ints(len(vocabulary)))
        for token in sorted(vocabulary, key=vocabulary.get):
            out.write(_ints(len(token)) + token.translate(to_byte).encode("latin-1"))
        for name, tensor in read_tensors(weights.parent).items():
            out.write(_record(name, load_tensor(tensor)))


def _record(name, values):
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    is_half = values.ndim > 1 and "positional" not in name
    if re.search(r"conv\d\.bias", name):
        values = values[:, None]
    head = _ints(values.ndim, len(name), is_half, *values.shape[::-1])
    return head + name.encode() + values.astype(np.float16 if is_half else np.float32).tobytes()


def _ints(*values):
    return struct.pack(f"<{len(values)}i", *values)
