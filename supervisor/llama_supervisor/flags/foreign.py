"""Other servers' settings, and the setting that does the same here."""

import logging
import re
from collections.abc import Mapping

from llama_supervisor.flags.options import Options

log = logging.getLogger(__name__)

# Each is one of the engine's flags, or else a sentence. The names are vLLM's, LMI's, TGI's and
# Ollama's, in the form that variables have.
_GROUPS = {
    "--ctx-size": """MAX_MODEL_LEN MAX_TOTAL_TOKENS MAX_INPUT_LENGTH MAX_INPUT_TOKENS MAX_SEQ_LEN
        CONTEXT_LENGTH CONTEXT_SIZE N_CTX NUM_CTX N_POSITIONS""",
    "--n-predict": "MAX_TOKENS MAX_NEW_TOKENS MAX_OUTPUT_TOKENS NUM_PREDICT",
    "--parallel": """MAX_NUM_SEQS MAX_ROLLING_BATCH_SIZE MAX_CONCURRENT_REQUESTS MAX_BATCH_SIZE
        MAX_RUNNING_REQUESTS NUM_PARALLEL""",
    "--batch-size": """MAX_NUM_BATCHED_TOKENS MAX_BATCH_PREFILL_TOKENS
        MAX_ROLLING_BATCH_PREFILL_TOKENS""",
    "--alias": "SERVED_MODEL_NAME",
    "--model": "MODEL_ID MODEL_PATH",
    "--model-draft": "SPECULATIVE_MODEL SPECULATIVE_DRAFT_MODEL SPECULATIVE_CONFIG",
    "--lora": "ENABLE_LORA LORA_MODULES LORA_ADAPTERS",
    "--cache-type-k": "KV_CACHE_DTYPE KV_CACHE_TYPE",
    "--repeat-penalty": "REPETITION_PENALTY",
    "--fit-target": "GPU_MEMORY_UTILIZATION CUDA_MEMORY_FRACTION MEM_FRACTION_STATIC",
    "A model is spread over all visible GPUs, and --split-mode says how.": """NUM_GPUS NUM_SHARD
        TENSOR_PARALLEL_SIZE TENSOR_PARALLEL_DEGREE PIPELINE_PARALLEL_SIZE""",
    "The model's file decides that. Name one, as in owner/repo:Q4_K_M.": """DTYPE QUANTIZE
        QUANTIZATION""",
    "Put a revision in the model's name, as in hf://owner/repo@REVISION.": "REVISION",
    'Set defaults = { system = "..." } under [backends.main] in the TOML file that '
    "LLAMA_GATEWAY_CONFIG names.": "SYSTEM_PROMPT SYSTEM_PROMPT_FILE",
    "It is not needed here. Remove it.": """TRUST_REMOTE_CODE ENFORCE_EAGER ROLLING_BATCH
        ENABLE_PREFIX_CACHING ENABLE_CHUNKED_PREFILL ENABLE_AUTO_TOOL_CHOICE TOOL_CALL_PARSER
        REASONING_PARSER MESSAGES_API_ENABLED""",
}
_HERE = {name: here for here, names in _GROUPS.items() for name in names.split()}
# After the other containers' prefixes come the ways in which people misremember ours.
_PREFIXED = re.compile(r"(?:SM_VLLM|SM_SGLANG|OPTION|LLAMA_?CPP|SM_LLAMA(?!_?CPP_))_(.+)")
_TGI = re.compile(
    r"(?:SM_|HF_MODEL_)(NUM_GPUS|QUANTIZE|REVISION)"
    r"|(MAX_(?:INPUT_LENGTH|(?:INPUT|TOTAL|BATCH_PREFILL)_TOKENS|CONCURRENT_REQUESTS))"
)
_HONOURED = ("OPTION_TGI_COMPAT",)


def advice(name: str, prefix: str) -> str | None:
    """What to use in place of `name`. `prefix` is `--`, or that of the variables to suggest."""
    here = _HERE.get(name.lstrip("-").replace("-", "_").upper())
    return _use(here, prefix) if here and here.startswith("--") else here


def warn_of_variables(options: Options, environ: Mapping[str, str], prefix: str) -> None:
    """These are often left over from another container, so they do not stop the start."""
    for variable, text in sorted(environ.items()):
        found = _PREFIXED.fullmatch(variable) or _TGI.fullmatch(variable)
        if not found or not text.strip() or variable in _HONOURED:
            continue
        name = found[found.lastindex or 0]
        own = options.spelling(name)
        remedy = advice(name, prefix) or (own and _use(own, prefix))
        if remedy or variable.startswith(("SM_", "OPTION_")):
            remedy = remedy or f"The engine's settings begin with {prefix}."
            log.warning("%s has no effect here. %s", variable, remedy)


def _use(flag: str, prefix: str) -> str:
    name = flag if prefix == "--" else prefix + flag.lstrip("-").replace("-", "_").upper()
    return f"Use {name} for that."
