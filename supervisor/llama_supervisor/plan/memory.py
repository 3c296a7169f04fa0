"""How much memory an engine needs, estimated from its models' headers."""

from llama_supervisor.flags.read import EngineFlags
from llama_supervisor.models.types import Model, ModelFiles

MIB = 1 << 20
DEFAULT_UBATCH = 512

_PROCESS = 96 * MIB  # code, vocabulary and HTTP threads
_IMAGE_ENCODER = 512 * MIB
_LARGEST_VOCABULARY = 262_144

# These architectures keep only one key and one value per layer and token. Sliding windows,
# recurrent layers and latent attention add checkpoints or state that the header does not size.
_PLAIN_ATTENTION = frozenset(
    {"llama", "mistral3", "smollm3", "gemma", "phi2", "phi3", "granite", "granitemoe"}
    | {"qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"}
    | {"command-r", "falcon", "glm4", "gpt2", "gptneox", "internlm2", "olmo", "starcoder2"}
)
# These architectures have no KV cache at all.
_ENCODERS = frozenset(
    {"bert", "eurobert", "modern-bert", "neo-bert", "nomic-bert", "nomic-bert-moe"}
    | {"gemma-embedding", "jina-bert-v2", "jina-bert-v3", "t5encoder"}
)
_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}


def trained_context(model: Model | None, flags: EngineFlags) -> int:
    """The longest context that the engine gives a request, or 0 where that is not known."""
    stretched = flags.text("--rope-scaling") == "yarn" or flags.on("--yarn-orig-ctx")
    if model is None or stretched or _is_overridden(model, flags):
        return 0
    return model.number("context_length")


def is_encoder(model: Model) -> bool:
    return model.architecture in _ENCODERS


def loaded_bytes(files: ModelFiles) -> int:
    """Estimate the memory that does not grow with the context or the batch, mostly weights."""
    weights = sum(each.size for each in (files.model, files.projector, files.draft) if each)
    return weights + _PROCESS + (_IMAGE_ENCODER if files.projector else 0)


def token_bytes(files: ModelFiles, flags: EngineFlags) -> int | None:
    """Return the KV cache's bytes per token, a draft model's included, or None if unknown."""
    if files.model is None or _is_overridden(files.model, flags):
        return None
    if is_encoder(files.model):
        return 0
    sizes = [_kv_bytes(files.model, flags, "")]
    if files.draft:
        sizes.append(_kv_bytes(files.draft, flags, "-draft"))
    return sum(sizes) if all(sizes) else None


def batch_bytes(model: Model, flags: EngineFlags, tokens: int, context: int, pooled: bool) -> int:
    """Working memory for one physical batch of `tokens`."""
    width = model.number("embedding_length")
    floats = 3 * (model.number("feed_forward_length") or 4 * width) + 8 * width
    floats += 2 * context  # the attention mask, and its copy
    if flags.text("--flash-attn") == "off":
        floats += model.number("attention.head_count") * context
    if not pooled:
        return 4 * floats * tokens
    # When embedding or reranking, every token is an output and gets a row of logits.
    vocabulary = model.number("vocab_size") or _LARGEST_VOCABULARY
    if is_encoder(model):
        return 4 * (floats + vocabulary) * tokens
    # A decoder also computes the logits, and BLAS builds dequantize its output layer to do so.
    return 4 * ((floats + 2 * vocabulary) * tokens + vocabulary * width)


def _is_overridden(model: Model, flags: EngineFlags) -> bool:
    return any(f"{model.architecture}." in each for each in flags.values("--override-kv"))


def _kv_bytes(model: Model, flags: EngineFlags, suffix: str) -> int:
    heads = model.number("attention.head_count")
    if model.architecture not in _PLAIN_ATTENTION or not heads:
        return 0
    bits = 0.0
    for part in ("key", "value"):
        length = model.number(f"attention.{part}_length")
        length = length or model.number("embedding_length") // heads
        bits += length * _BITS.get(flags.text(f"--cache-type-{part[0]}{suffix}") or "", 16)
    kv_heads = model.number("attention.head_count_kv") or heads
    return int(model.number("block_count") * kv_heads * bits / 8)
