"""Tiny GGUF files and checkpoints. The gguf package writes the former, as an independent peer."""

import json

import gguf
import numpy as np
import pytest

from llama_supervisor.errors import StartupError
from llama_supervisor.models.adapters import resolve_adapter
from llama_supervisor.models.files import load_model
from llama_supervisor.models.resolve import resolve_models
from llama_supervisor.models.types import ModelRequest, Reference
from tests.support import adapters
from tests.support.conversions import finish


def write_gguf(path, architecture="llama", values=None, tensors=("a", "b", "c"), **splitting):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in ({f"{architecture}.embedding_length": 64} | (values or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name in tensors:
        writer.add_tensor(name, np.ones((8, 32), np.float32))
    finish(writer)
    return path


def write_projector(path, width=64):
    return write_gguf(path, "clip", {"clip.vision.projection_dim": width})


def write_head(path, kind):
    """`kind` is an architecture, `dspark` or `mtp`."""
    if kind == "mtp":
        layers = {"qwen35.nextn_predict_layers": 1}
        return write_gguf(path, "qwen35", layers, ["blk.2.nextn.eh_proj.weight"])
    if kind == "dspark":
        return write_gguf(path, "dflash", tensors=["markov_w1.weight"])
    return write_gguf(path, kind)


def write_split(path, **options):
    write_gguf(path, split_max_tensors=1, **options)
    return sorted(path.parent.glob(f"{path.stem}-*-of-*"))


CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "rope_theta": 5000.0,
    "tie_word_embeddings": True,
    "vocab_size": 6,
}
TOKENIZER = {
    "added_tokens": [{"id": 3, "content": "<|end|>", "special": True}],
    "pre_tokenizer": {
        "type": "Sequence",
        "pretokenizers": [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        ],
    },
    "model": {"type": "BPE", "vocab": {"Ġ": 0, "b": 1, "Ġb": 2}, "merges": [["Ġ", "b"]]},
}
SHAPES = {
    "model.embed_tokens.weight": (6, 32),
    "model.norm.weight": (32,),
    "model.layers.0.input_layernorm.weight": (32,),
    "model.layers.0.post_attention_layernorm.weight": (32,),
    **{f"model.layers.0.self_attn.{each}_proj.weight": (32, 32) for each in "qkvo"},
    "model.layers.0.mlp.gate_proj.weight": (64, 32),
    "model.layers.0.mlp.up_proj.weight": (64, 32),
    "model.layers.0.mlp.down_proj.weight": (32, 64),
}


def write_safetensors(path, shapes):
    entries, data = {}, b""
    for name, shape in shapes.items():
        weights = np.random.default_rng(list(name.encode())).normal(size=shape).astype("<f2")
        span = [len(data), len(data) + weights.nbytes]
        entries[name] = {"dtype": "F16", "shape": shape, "data_offsets": span}
        data += weights.tobytes()
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def write_checkpoint(folder, config=None, tokenizer=None, shapes=SHAPES):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER | (tokenizer or {})))
    settings = {"eos_token": "<|end|>", "chat_template": "{{ messages }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    write_safetensors(folder / "model.safetensors", shapes)
    return folder


def write_base(folder, name="LlamaForCausalLM", architecture=None):
    path = folder / "base.gguf"
    writer = gguf.GGUFWriter(path, architecture or adapters.CLASSES[name][0])
    writer.add_key_length(adapters.HEAD_WIDTH)
    for target, *shape in adapters.modules_of(name).values():
        writer.add_tensor(target, np.zeros(shape, np.float32))
    finish(writer)
    return load_model(path, "")


def resolve_lora(source, base):
    return resolve_adapter(Reference(str(source), "SOURCE"), base, ModelRequest())


def resolve(model=None, **settings):
    """Each reference's origin is its field's name in capitals."""
    references = ("model", "model_dir", "hf_repo", "hf_model_id", "projector", "draft")
    fields = {
        name: Reference(str(value), name.upper()) if name in references else value
        for name, value in (settings | {"model": model}).items()
        if value is not None
    }
    return resolve_models(ModelRequest(**fields))


def refusal(model=None, **settings):
    with pytest.raises(StartupError) as caught:
        resolve(model, **settings)
    return str(caught.value)
