"""Slots, context, batch and prompt cache for one engine, within the memory that it may use.

`room` is the memory left after the weights. Extra slots stay within half of it and the prompt
cache within a quarter, and neither takes what the gateway may need for request bodies. Only the
context of a single request may take more.
"""

from dataclasses import dataclass

from llama_supervisor.flags.read import EngineFlags
from llama_supervisor.models.types import Model, ModelFiles
from llama_supervisor.plan import memory
from llama_supervisor.plan.memory import DEFAULT_UBATCH, MIB
from llama_supervisor.plan.model_flags import modes
from llama_supervisor.plan.types import Choice

MAX_SLOTS = 16
ENGINE_SLOTS = 4  # what the engine chooses by itself
MIN_CONTEXT = 4096  # the engine's own floor when it shrinks a context

_REQUEST_BODIES = 384 * MIB
_ENGINE_BATCH = 2048
_ENGINE_PROMPT_CACHE = 8192 * MIB
_LAYOUT_FLAGS = ("--parallel", "--kv-unified", "--kv-unified-per-slot")
# These projectors use non-causal attention, so a whole image must fit in one physical batch.
_WHOLE_IMAGE_TOKENS = {"gemma3": 256, "gemma4v": 1120, "gemma4uv": 1120, "deepseek4v": 384}
# Only encoders with a small batch get these. In a large one, attention costs more than they save.
_ENCODER_SLOTS = (
    Choice("--parallel", (str(MAX_SLOTS),), "so that short inputs fill a batch together"),
    Choice("--kv-unified", (), "so that each slot keeps the whole context"),
)


@dataclass(frozen=True)
class Sizing:
    choices: tuple[Choice, ...]
    needs: int | None  # the bytes of `room` that the engine will take, or None if unknown


def slot_layout(context: int, affordable: int, asked: bool, drafts: bool) -> tuple[int, bool]:
    """Return the number of slots, and whether they share one KV cache of `context` tokens.

    `affordable` is the tokens of KV cache that memory allows. `asked` is whether the user chose
    the context.
    """
    most = ENGINE_SLOTS if drafts else MAX_SLOTS  # speculative decoding helps only small batches
    # The engine touches its whole cache as it starts, so a 128k default is never multiplied.
    tokens = min(affordable, 262_144 if asked else 65_536)
    if (separate := min(most, tokens // context)) >= ENGINE_SLOTS:
        return separate, False
    return max(ENGINE_SLOTS, min(most, context // 2048)), True


def size_engine(flags: EngineFlags, files: ModelFiles, room: int | None, gpu: int) -> Sizing:
    """`gpu` is the memory of the GPUs in use. `build_plan` drops choices that the user made."""
    model = files.model
    pooled = any(modes(flags, model))
    per_token = None if gpu else memory.token_bytes(files, flags)
    trained = memory.trained_context(model, flags)
    context = flags.number("--ctx-size") or trained
    choices: list[Choice] = []
    needs = None
    if model and context:
        batch_room = room // 2 if room is not None else 1024 * MIB
        if gpu:
            batch_room = min(batch_room, (gpu - model.size) // 4)
        wanted = _whole_input(flags, files, min(context, trained or context), pooled)
        ubatch, choices = _batch(flags, model, wanted, batch_room, pooled)
        if per_token is not None and room is not None:
            reach = ubatch if memory.is_encoder(model) else min(context, 32_768)
            needs = memory.batch_bytes(model, flags, ubatch, reach, pooled)
            if per_token:
                tokens, layout = _context(flags, files, context, per_token, room - needs, pooled)
                needs += tokens * per_token
                choices += layout
            elif ubatch <= DEFAULT_UBATCH and not any(map(flags.get, _LAYOUT_FLAGS)):
                choices += _ENCODER_SLOTS
    cache, cache_choices = _prompt_cache(flags, room, needs, pooled)
    return Sizing((*choices, *cache_choices), None if needs is None else needs + cache)


def padded(tokens: int) -> int:
    """The engine rounds a context up to a multiple of 256."""
    return -(-tokens // 256) * 256


def _context(
    flags: EngineFlags, files: ModelFiles, context: int, per_token: int, room: int, pooled: bool
) -> tuple[int, list[Choice]]:
    """The tokens of KV cache that the engine will hold, and the flags that lay them out."""
    asked = flags.on("--ctx-size")
    why = "as asked" if asked else "the length that the model was trained on"
    if not asked and (per_slot := flags.number("--kv-unified-per-slot") or 0) > 0:
        return per_slot * slot_count(flags), []
    if not flags.number("--ctx-size") and not is_unified(flags):
        context *= slot_count(flags)  # newer engines give each slot the whole default context
    fits = max(MIN_CONTEXT, room * 7 // 8 // per_token // 256 * 256)
    shrunk = not asked and context > fits and flags.text("--fit") != "off"
    if shrunk:
        context, why = fits, f"what memory allows of the default {context:,}"
    context = padded(context)
    if pooled or any(map(flags.get, _LAYOUT_FLAGS)):
        return context, [Choice("--ctx-size", (str(context),), why)] if shrunk else []

    affordable = min(room // 2, room - _REQUEST_BODIES) // per_token
    slots, shared = slot_layout(context, affordable, asked, files.draft is not None)
    tokens = context if shared else context * slots
    size = f"{tokens * per_token // MIB:,} MiB of the {max(room, 0) // MIB:,} MiB left"
    if shared:
        return tokens, [
            Choice("--ctx-size", (str(tokens),), f"the most that one request may use, {why}"),
            Choice("--parallel", (str(slots),), f"slots that share one KV cache: {size}"),
            Choice("--kv-unified", (), "a whole context for each slot would take too much memory"),
        ]
    return tokens, [
        Choice("--ctx-size", (str(tokens),), f"{context:,} tokens for each slot, {why}"),
        Choice("--parallel", (str(slots),), f"slots with a KV cache each: {size}"),
    ]


def slot_count(flags: EngineFlags) -> int:
    return max(flags.number("--parallel") or 0, 0) or ENGINE_SLOTS


def is_unified(flags: EngineFlags) -> bool:
    """Without --parallel the engine shares its cache, whatever --kv-unified says."""
    return (flags.number("--parallel") or -1) < 0 or flags.on("--kv-unified")


def _whole_input(flags: EngineFlags, files: ModelFiles, context: int, pooled: bool) -> int:
    """The longest input that the engine cannot split over several physical batches."""
    if pooled and files.model:
        last_token = (flags.text("--pooling") or "") == "last" or (
            not flags.on("--pooling")
            and not flags.on("--reranking")
            and files.model.number("pooling_type") == 3
        )
        return 0 if last_token and not memory.is_encoder(files.model) else context
    if files.projector:
        header = files.projector.metadata
        kind = header.get("clip.vision.projector_type") or header.get("clip.projector_type")
        if kind in _WHOLE_IMAGE_TOKENS:
            return max(flags.number("--image-max-tokens") or 0, 0) or _WHOLE_IMAGE_TOKENS[kind]
    return 0


def _batch(
    flags: EngineFlags, model: Model, wanted: int, room: int, pooled: bool
) -> tuple[int, list[Choice]]:
    """The physical batch size, raised towards `wanted` as far as `room` allows."""
    ubatch, choices = flags.number("--ubatch-size") or DEFAULT_UBATCH, []
    if wanted > ubatch and not flags.on("--ubatch-size"):
        ubatch = min(wanted, flags.number("--batch-size") or wanted)
        why = f"the engine cannot split an {'input' if pooled else 'image'} over batches"
        while (
            ubatch > DEFAULT_UBATCH
            and memory.batch_bytes(model, flags, ubatch, ubatch, pooled) > room
        ):
            ubatch = max(DEFAULT_UBATCH, padded(ubatch) - 256)
            why = f"the longest input that memory allows, of the model's {wanted:,} tokens"
        choices.append(Choice("--ubatch-size", (str(ubatch),), why))
    if wanted and ubatch > _ENGINE_BATCH:
        choices.append(Choice("--batch-size", (str(ubatch),), "it caps the physical batch"))
    return ubatch, choices


def _prompt_cache(
    flags: EngineFlags, room: int | None, needs: int | None, pooled: bool
) -> tuple[int, list[Choice]]:
    if (asked := flags.number("--cache-ram")) is not None:
        return max(asked, 0) * MIB, []
    if flags.on("--lora") or flags.on("--lora-scaled"):
        size, why = 0, "a cached prompt would carry one adapter's results into another's request"
    elif pooled:
        size, why = 0, "embedding and reranking requests do not come back to a prompt"
    elif room is None:
        return 0, []
    else:
        # Older engines add an entry before they evict one, so the cache gets half of what is free.
        free = room // 2 if needs is None else room - needs
        size = max(0, min(room // 4, (free - _REQUEST_BODIES) // 2, _ENGINE_PROMPT_CACHE))
        why = f"MiB for cached prompts, at most a quarter of the {max(room, 0) // MIB:,} MiB left"
    return size, [Choice("--cache-ram", (str(size // MIB),), why)]
