"""A Qwen3.5 with random weights and its MTP head, on the real engine."""

import gguf
import numpy as np
import pytest

from tests.support.conversions import finish
from tests.support.gateway import running_gateway
from tests.support.model_stores import running_hub

WIDTH = 64
SETTINGS = {
    "block_count": 3,
    "nextn_predict_layers": 1,
    "full_attention_interval": 2,
    "context_length": 512,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.head_count": 1,
    "attention.head_count_kv": 1,
    "rope.dimension_count": WIDTH,
    "ssm.conv_kernel": 4,
    "ssm.inner_size": WIDTH,
    "ssm.state_size": WIDTH,
    "ssm.time_step_rank": 1,
    "ssm.group_count": 1,
}
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
VECTOR, SQUARE = (WIDTH,), (WIDTH, WIDTH)
COMMON = dict.fromkeys(("attn_norm", "post_attention_norm"), VECTOR)
COMMON |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), SQUARE)
RECURRENT = COMMON | {
    "attn_qkv": (3 * WIDTH, WIDTH),
    "attn_gate": SQUARE,
    "ssm_conv1d": (3 * WIDTH, 4),
    "ssm_alpha": (1, WIDTH),
    "ssm_beta": (1, WIDTH),
    "ssm_norm": VECTOR,
    "ssm_out": SQUARE,
}
ATTENTION = COMMON | {"attn_q": (2 * WIDTH, WIDTH), "attn_q_norm": VECTOR, "attn_k_norm": VECTOR}
ATTENTION |= dict.fromkeys(("attn_k", "attn_v", "attn_output"), SQUARE)
MTP = ATTENTION | {
    "nextn.eh_proj": (WIDTH, 2 * WIDTH),
    "nextn.enorm": VECTOR,
    "nextn.hnorm": VECTOR,
}


def write_qwen(path, layers, settings):
    writer = gguf.GGUFWriter(path, "qwen35")
    for key, value in settings.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": VECTOR}
    for number, layer in layers.items():
        shapes |= {f"blk.{number}.{name}.weight": shape for name, shape in layer.items()}
        if layer is RECURRENT:
            shapes |= {f"blk.{number}.ssm_a": (1,), f"blk.{number}.ssm_dt.bias": (1,)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.1, shape).astype(np.float32))
    finish(writer)
    return path


@pytest.mark.parametrize("source", ["hub", "folder"])
def test_a_head_is_found_and_drafts(tmp_path, source):
    folder = tmp_path / "model"
    folder.mkdir()
    without_mtp = SETTINGS | {"block_count": 2, "nextn_predict_layers": 0}
    model = write_qwen(folder / "tiny-F32.gguf", {0: RECURRENT, 1: ATTENTION}, without_mtp)
    head = write_qwen(folder / "mtp-tiny-F32.gguf", {2: MTP}, SETTINGS)
    arguments = {
        "hub": ("acme/tiny", "--spec-type", "draft-mtp"),
        "folder": (folder, "--model-draft", head),
    }[source]
    with running_hub() as hub:
        hub.publish("acme/tiny", {path.name: path for path in (model, head)})
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        with running_gateway(*arguments, "--threads", "1", "--ctx-size", "256", env=env) as gateway:
            question = {"prompt": "Hi", "max_tokens": 8, "grammar": "root ::= [a-z]{20}"}
            answer = gateway.post("/v1/completions", question).json()
    assert answer["timings"]["draft_n"] > 0
