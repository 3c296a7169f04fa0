"""Real GGUFs with random weights, for architectures whose published models are too large to test.

They are narrow, so they compute quickly, but their caches are as large as those of real models.
They use the chat model's tokenizer and template, and answer with nonsense.
"""

import numpy as np

from llama_supervisor.cache import cache_dir, ensure
from tests.support.real_models import CHAT, checkpoint

# Random tokens may not be valid UTF-8, which older engines answer with a 500. Add this to a body.
PLAIN_ANSWER = {"grammar": 'root ::= "Go on."'}
WINDOW = 512  # The sliding window's length in tokens.

_WIDTH = 128
_TRAINED_CONTEXT = 262_144
_FEED_FORWARD = {
    "ffn_gate.weight": (256, _WIDTH),
    "ffn_up.weight": (256, _WIDTH),
    "ffn_down.weight": (_WIDTH, 256),
    "attn_norm.weight": (_WIDTH,),
    "post_attention_norm.weight": (_WIDTH,),
}


def sliding_window_model():
    """A Gemma 3 in which five of every six layers see only the window. It wants 4 GiB of cache."""
    return _cached("gemma3", _write_gemma3)


def hybrid_model():
    """A Qwen3.5 in which three of every four layers are recurrent. It wants 3 GiB of cache."""
    return _cached("qwen35", _write_qwen35)


def _write_gemma3(writer):
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_sliding_window(WINDOW)
    layer = _FEED_FORWARD | _attention(queries=4, keys=4, outputs=4)
    return [layer | {"ffn_norm.weight": (_WIDTH,), "post_ffw_norm.weight": (_WIDTH,)}] * 24


def _write_qwen35(writer):
    state, groups, heads = 128, 2, 8
    inner, mixed = state * heads, state * (2 * groups + heads)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(groups)
    recurrent = _FEED_FORWARD | {
        "attn_qkv.weight": (mixed, _WIDTH),
        "attn_gate.weight": (inner, _WIDTH),
        "ssm_conv1d.weight": (mixed, 4),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, _WIDTH),
        "ssm_alpha.weight": (heads, _WIDTH),
        "ssm_norm.weight": (state,),
        "ssm_out.weight": (_WIDTH, inner),
    }
    # Each query head comes with a gate of the same size.
    return [*[recurrent] * 3, _FEED_FORWARD | _attention(queries=8, keys=4, outputs=4)] * 3


def _attention(queries, keys, outputs):
    """The shapes of a layer's attention, given its numbers of heads."""
    return {
        "attn_q.weight": (queries * 256, _WIDTH),
        "attn_k.weight": (keys * 256, _WIDTH),
        "attn_v.weight": (keys * 256, _WIDTH),
        "attn_output.weight": (_WIDTH, outputs * 256),
        "attn_q_norm.weight": (256,),
        "attn_k_norm.weight": (256,),
    }


def _cached(architecture, write_layers):
    def make(target):
        import gguf

        from llama_supervisor.models.convert.checkpoint import read_json
        from llama_supervisor.models.convert.tokenizer import write_tokenizer
        from tests.support.conversions import finish

        config = read_json(checkpoint(CHAT) / "config.json")
        writer = gguf.GGUFWriter(target, architecture)
        layers = write_layers(writer)
        writer.add_block_count(len(layers))
        writer.add_context_length(_TRAINED_CONTEXT)
        writer.add_embedding_length(_WIDTH)
        writer.add_feed_forward_length(256)
        writer.add_key_length(256)
        writer.add_value_length(256)
        writer.add_layer_norm_rms_eps(1e-6)
        write_tokenizer(writer, checkpoint(CHAT), config)

        shapes = {
            "token_embd.weight": (config["vocab_size"], _WIDTH),
            "output_norm.weight": (_WIDTH,),
        }
        for number, layer in enumerate(layers):
            shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
        random = np.random.default_rng(0)
        for name, shape in shapes.items():
            writer.add_tensor(name, _weights(random, name, shape))
        finish(writer)

    folder = cache_dir() / "test-models" / f"random-{architecture}"
    return ensure(folder / f"random-{architecture}-F16.gguf", make)


def _weights(random, name, shape):
    if name.endswith("ssm_a"):
        return np.full(shape, -0.1, np.float32)  # The recurrent state must decay.
    if len(shape) == 1:
        return np.ones(shape, np.float32)
    return random.normal(0, 0.05, shape).astype(np.float32 if "conv" in name else np.float16)
