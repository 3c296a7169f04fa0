"""Choose one engine's context and slots within the memory that it may use.

The context of one request comes first. What is left goes to more slots, because decoding many
requests in one batch costs little more than decoding a few.

Any request and any saved prompt must fit each of a model's replicas. So they all get the context
and the kind of cache that the one with the least memory can afford.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from llama_supervisor.flags.read import EngineFlags
from llama_supervisor.sizing.batch import DEFAULT_UBATCH, padded
from llama_supervisor.sizing.estimate import HOST, MIB, is_encoder, trained_context
from llama_supervisor.sizing.memory import Layout, Room, Share, usage
from llama_supervisor.sizing.model_flags import draft_types, modes
from llama_supervisor.sizing.types import Choice, ResolvedEngine

ENGINE_SLOTS = 4  # This is what the engine chooses by itself.
MIN_CONTEXT = 4096  # This is the engine's own floor when it shrinks a context.
FEWEST_CHECKPOINTS = 2  # With these, the next turn of a chat continues from the one before.

# Callers come in powers of two. With 14 slots, 16 of them would run as 14 and then 2.
_SLOT_COUNTS = (128, 64, 32, 16, 8, 4)
_CPU_SLOTS = 16
_GPU_SLOTS = 128  # The engine samples on one thread, which by now takes longer than the GPU's step.
_SHARING_SLOTS = 64  # In a shared cache, the work of attention grows with the square of the slots.
_ENOUGH_SLOTS = 32  # A long default context may not leave a GPU with fewer than this.
_USEFUL_TOKENS = 32_768  # A further replica is not worth a smaller KV cache than this.
_SHORT_CONTEXT = 8192  # Four of these fit a shared cache that takes about one pass to read.
_SHARED_MACHINE_EXTRA = 1536 * MIB
_QUICK_CONTEXT = 8192  # An engine zeroes its whole KV cache as it starts, while callers wait.
_TOKENS_FOR_A_SLOT = 256  # A short chat needs this much of a shared cache.
_SPARE = 512 * MIB  # Slots leave this, or an eighth of the room, for cached prompts.
_LAYOUT_FLAGS = ("--parallel", "--kv-unified", "--kv-unified-per-slot")


def slot_count(flags: EngineFlags) -> int:
    return max(flags.number("--parallel") or 0, 0) or ENGINE_SLOTS


def is_unified(flags: EngineFlags) -> bool:
    """Without --parallel the engine shares its cache, whatever --kv-unified says."""
    return (flags.number("--parallel") or -1) < 0 or flags.on("--kv-unified")


def engine_layout(engine: ResolvedEngine, ubatch: int) -> Layout:
    """What the engine would make of the user's flags. It has no tokens if they are unknown."""
    flags = engine.flags
    slots, shared = slot_count(flags), is_unified(flags)
    tokens = flags.number("--ctx-size") or 0
    if not flags.on("--ctx-size"):
        tokens = max(0, flags.number("--kv-unified-per-slot") or 0) * slots
    # Newer engines give each slot the whole default context.
    tokens = tokens or trained_context(engine.files.model, flags) * (1 if shared else slots)
    checkpoints = flags.number("--ctx-checkpoints")
    checkpoints = FEWEST_CHECKPOINTS if checkpoints is None else max(0, checkpoints)
    return Layout(slots, padded(tokens), shared, ubatch, checkpoints)


def least_layout(engine: ResolvedEngine, ubatch: int) -> Layout:
    """The engine's layout, with a default context shortened as far as it may be."""
    layout, flags = engine_layout(engine, ubatch), engine.flags
    fixed = flags.on("--ctx-size") or flags.on("--kv-unified-per-slot")
    if fixed or flags.text("--fit") == "off":
        return layout
    return replace(layout, tokens=min(layout.tokens, MIN_CONTEXT))


def useful_layout(engine: ResolvedEngine, ubatch: int) -> Layout:
    """The least that a replica should have: a long request, or eight short ones at once."""
    least, default = least_layout(engine, ubatch), engine_layout(engine, ubatch)
    if any(map(engine.flags.get, _LAYOUT_FLAGS)) or any(modes(engine.flags, engine.files.model)):
        return replace(least, tokens=max(least.tokens, min(default.tokens, _USEFUL_TOKENS)))
    return replace(least, tokens=max(least.tokens, min(8 * default.tokens, _USEFUL_TOKENS)))


def choose_layouts(
    shares: Sequence[Share], ubatch: int, dedicated: bool
) -> list[tuple[Layout, list[Choice]]]:
    """Return a layout and its flags for each replica of one model."""
    engine = shares[0].engine
    flags, model = engine.flags, engine.estimates[0].model
    default = engine_layout(engine, ubatch)
    own = any(map(flags.get, _LAYOUT_FLAGS))
    if is_encoder(model):
        # In a large batch, attention costs more than further slots save.
        if own or ubatch > DEFAULT_UBATCH:
            return [(default, [])] * len(shares)
        choices = [
            Choice("--parallel", (str(_CPU_SLOTS),), "so that short inputs fill a batch together"),
            Choice("--kv-unified", (), "so that each slot keeps the whole context"),
        ]
        return [(replace(default, slots=_CPU_SLOTS), choices)] * len(shares)

    longest = default
    if engine.starts_often and least_layout(engine, ubatch) != default:
        caches = 1 if default.shared else default.slots
        longest = replace(default, tokens=min(default.tokens, caches * _QUICK_CONTEXT))
    fitted = (_fit_context(each.engine, longest, each.room, dedicated) for each in shares)
    base = min(fitted, key=lambda layout: layout.tokens)
    why = "as asked" if flags.on("--ctx-size") else "the length that the model was trained on"
    if base != default:
        why = f"what memory allows of the default {default.tokens:,}"
    if base == longest != default:
        why = "a longer context would slow every load"
    if own or engine.starts_often or any(modes(flags, model)):
        choices = [] if base == default else [Choice("--ctx-size", (str(base.tokens),), why)]
        return [(base, choices)] * len(shares)
    layouts = _add_slots(shares, base, dedicated)
    return [(layout, _layout_choices(layout, base.tokens, why)) for layout in layouts]


def _fit_context(engine: ResolvedEngine, default: Layout, room: Room, dedicated: bool) -> Layout:
    """Shorten a default context to 7/8 of what the weights leave, or half on a shared machine."""
    fixed = usage(engine, replace(default, tokens=0))
    allowed = {}
    for device, size in room.items():
        left = size - fixed.on(device)
        allowed[device] = size - left // (8 if dedicated or device != HOST else 2)

    def too_long(tokens: int) -> bool:
        return not usage(engine, replace(default, tokens=tokens)).fits(allowed)

    lengths = range(least_layout(engine, default.ubatch).tokens, default.tokens + 1, 256)
    return replace(default, tokens=lengths[max(0, bisect_left(lengths, True, key=too_long) - 1)])


def _add_slots(shares: Sequence[Share], base: Layout, dedicated: bool) -> list[Layout]:
    """Separate caches are equal in number too, or the engine refuses another's saved prompt."""
    layouts = [*_best_first(shares[0].engine, base, dedicated)]
    fitting = []
    for share in shares:
        allowed = _room_for_slots(share.engine, base, share.room, dedicated)
        fitting.append([each for each in layouts if usage(share.engine, each).fits(allowed)])
    for layout in layouts:
        if (not layout.shared or layout is layouts[0]) and all(layout in own for own in fitting):
            return [layout] * len(shares)
    return [
        next((layout for layout in own if layout.shared), None) or _fewer_slots(share, base)
        for share, own in zip(shares, fitting, strict=True)
    ]


def _room_for_slots(engine: ResolvedEngine, base: Layout, room: Room, dedicated: bool) -> Room:
    used = usage(engine, base)
    extra = {device: size - used.on(device) for device, size in room.items()}
    # The file pages of repacked weights would be dropped for a context, but not for mere speed.
    extra[HOST] -= sum(estimate.repacked for estimate in engine.estimates)
    extra = {device: max(0, size - min(size // 8, _SPARE)) for device, size in extra.items()}
    if not dedicated:
        extra[HOST] = min(extra[HOST] // 2, shared_machine_extra(engine))
    return {device: min(room[device], used.on(device) + extra[device]) for device in room}


def shared_machine_extra(engine: ResolvedEngine) -> int:
    """On a shared machine, slots get at most this for their speed, and so do cached prompts."""
    return _SHARED_MACHINE_EXTRA // (engine.replicas or 1)


def _fewer_slots(share: Share, base: Layout) -> Layout:
    """Where each slot has a large state, fewer of them may fit."""
    fewer = (replace(base, slots=slots) for slots in (ENGINE_SLOTS, 2, 1))
    return next((layout for layout in fewer if usage(share.engine, layout).fits(share.room)), base)


def _best_first(engine: ResolvedEngine, base: Layout, dedicated: bool) -> Iterator[Layout]:
    """In a shared cache attention runs over all prompts, so a cache for each slot comes first.

    On a GPU, that holds only where a long context was asked for. Separate caches share a forward
    pass only between adjacent busy slots, and short chats lose more by those further passes.
    """
    on_gpu, context = bool(engine.gpus), base.tokens
    most = _GPU_SLOTS if on_gpu else _CPU_SLOTS
    if engine.files.draft or draft_types(engine):
        most = ENGINE_SLOTS  # Speculative decoding helps only small batches.
    counts = [count for count in _SLOT_COUNTS if count <= most]
    can_limit = "--kv-unified-per-slot" in engine.flags.options  # It keeps each to its context.
    if on_gpu and can_limit and context <= _SHORT_CONTEXT:
        slots = min(most, _SHARING_SLOTS)
        yield replace(base, slots=slots, tokens=min(slots, _USEFUL_TOKENS // context) * context)
    # A CPU zeroes the whole cache as the engine starts, so a long default is never multiplied.
    asked = engine.flags.on("--ctx-size")
    longest = 262_144 if on_gpu or asked else 65_536
    # A GPU gains more from many slots that share a cache than from a few with one each.
    fewest = min(most, 2 * ENGINE_SLOTS if asked else _ENOUGH_SLOTS) if on_gpu else 0
    may_separate = asked or not (on_gpu and can_limit)
    for slots in counts:
        if may_separate and slots >= fewest and (on_gpu or slots * context <= longest):
            yield replace(base, slots=slots, tokens=slots * context, shared=False)
    sizes: tuple[int, ...] = (1,)
    if can_limit:
        sizes = (8, 4, 2, 1) if on_gpu else (2, 1) if dedicated else (1,)
    for slots in (count for count in counts if count <= _SHARING_SLOTS):
        for size in sizes:
            tokens = size * context
            if (size == 1 or tokens <= longest) and tokens >= slots * _TOKENS_FOR_A_SLOT:
                yield replace(base, slots=slots, tokens=tokens)


def _layout_choices(layout: Layout, context: int, why: str) -> list[Choice]:
    tokens, slots = (str(layout.tokens),), (str(layout.slots),)
    if not layout.shared:
        return [
            Choice("--ctx-size", tokens, f"{context:,} tokens for each slot, {why}"),
            Choice("--parallel", slots, "slots with a KV cache each, as memory allows"),
        ]
    sharing = [
        Choice("--parallel", slots, "slots that share one KV cache"),
        Choice(
            "--kv-unified", (), "separate caches would take too much memory, or too many passes"
        ),
    ]
    if layout.tokens == context:
        return [Choice("--ctx-size", tokens, f"the most that one request may use, {why}"), *sharing]
    times = layout.tokens // context
    return [
        Choice("--ctx-size", tokens, f"{times} times one request's context, {why}"),
        Choice("--kv-unified-per-slot", (str(context),), "the most that one request may use"),
        *sharing,
    ]
