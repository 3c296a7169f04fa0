"""Two trained adapters for the chat model, and random ones for other architectures."""

import hashlib
import json
import struct
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "data" / "adapters"
TRAINED = json.loads((FOLDER / "trained.json").read_text())

WIDTH, INNER, HEADS, KV_HEADS, HEAD_WIDTH, VOCABULARY, RANK = 32, 48, 4, 2, 16, 40, 3
_QUERIES, _KEYS = HEADS * HEAD_WIDTH, KV_HEADS * HEAD_WIDTH
# For each module of a layer: its name in GGUF, its outputs and its inputs.
_OUTPUT = {"self_attn.o_proj": ("attn_output", WIDTH, _QUERIES)}
_DOWN = {"mlp.down_proj": ("ffn_down", WIDTH, INNER)}
_ATTENTION = _OUTPUT | {
    "self_attn.q_proj": ("attn_q", _QUERIES, WIDTH),
    "self_attn.k_proj": ("attn_k", _KEYS, WIDTH),
    "self_attn.v_proj": ("attn_v", _KEYS, WIDTH),
}
_DENSE = {"mlp.gate_proj": ("ffn_gate", INNER, WIDTH), "mlp.up_proj": ("ffn_up", INNER, WIDTH)}
_FUSED = {
    "self_attn.qkv_proj": ("attn_qkv", _QUERIES + 2 * _KEYS, WIDTH),
    "mlp.gate_up_proj": ("ffn_up", 2 * INNER, WIDTH),
}
_USUAL = _ATTENTION | _DENSE | _DOWN
# For each class of Transformers: the architecture of its GGUF, and the modules of a layer.
CLASSES = {
    "LlamaForCausalLM": ("llama", _USUAL),
    "MistralForCausalLM": ("llama", _USUAL),
    "GraniteForCausalLM": ("granite", _USUAL),
    "SmolLM3ForCausalLM": ("smollm3", _USUAL),
    "GemmaForCausalLM": ("gemma", _USUAL),
    "Gemma2ForCausalLM": ("gemma2", _USUAL),
    "Gemma3ForCausalLM": ("gemma3", _USUAL),
    "Gemma3ForConditionalGeneration": ("gemma3", _USUAL),
    "Phi3ForCausalLM": ("phi3", _OUTPUT | _FUSED | _DOWN),
    "Qwen2ForCausalLM": ("qwen2", _USUAL),
    "Qwen3ForCausalLM": ("qwen3", _USUAL),
    "Qwen3MoeForCausalLM": ("qwen3moe", _ATTENTION),
}


def modules_of(name):
    """Each adapted module of a two-layer model, with its tensor in GGUF and that one's shape."""
    architecture, layer = CLASSES[name]
    prefix = "model.language_model" if "Conditional" in name else "model"
    modules = {
        f"{prefix}.layers.{number}.{module}": (f"blk.{number}.{target}.weight", *shape)
        for number in range(2)
        for module, (target, *shape) in layer.items()
    }
    is_tied = architecture.startswith("gemma")
    return modules if is_tied else modules | {"lm_head": ("output.weight", VOCABULARY, WIDTH)}


def random_tensors(name="LlamaForCausalLM"):
    random, tensors = np.random.RandomState(0), {}  # This generator's stream never changes.
    for module, (_, rows, columns) in modules_of(name).items():
        for half, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
            values = random.uniform(-1, 1, shape).astype(np.float16)
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = values
    return tensors


def write_peft(folder, tensors=None, **config):
    header, data = {}, b""
    for name, values in (random_tensors() if tensors is None else tensors).items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": "F16", "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 6} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def digest(path):
    """A hash of all that the engine reads of an adapter."""
    import gguf

    reader = gguf.GGUFReader(path)
    keys = ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha")
    hashed = hashlib.sha256(repr([reader.fields[key].contents() for key in keys]).encode())
    for tensor in sorted(reader.tensors, key=lambda each: each.name):
        hashed.update(f"{tensor.name} {tensor.shape.tolist()}".encode() + tensor.data.tobytes())
    return hashed.hexdigest()
