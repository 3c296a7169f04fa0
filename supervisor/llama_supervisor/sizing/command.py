"""Merge the user's flags and the gateway's defaults into one command, without any I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from llama_supervisor.flags.checks import engine_files
from llama_supervisor.flags.read import ENGINE_PREFIX, SAGEMAKER_PREFIXES, EngineFlags
from llama_supervisor.flags.values import COMMA_LISTS, REPEATABLE, Setting
from llama_supervisor.launch import LaunchPlan
from llama_supervisor.models.types import ModelFiles
from llama_supervisor.sizing.batch import padded
from llama_supervisor.sizing.estimate import is_encoder, trained_context
from llama_supervisor.sizing.model_flags import draft_types, modes
from llama_supervisor.sizing.slots import is_unified, slot_count
from llama_supervisor.sizing.types import Choice, EnginePlan, ResolvedEngine

MASK = "***"
VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# Any user can read a process's arguments, so these travel in the engine's environment.
SECRETS = ("--api-key", "--hf-token", "--model-url", "--mmproj-url", "--mcp-servers-json")

# The gateway sets these itself: it does the listening, reads key files and needs the metrics.
_GATEWAY_FLAGS = ("--host", "--port", "--reuse-port", "--metrics", "--api-key", "--api-key-file")
# AIP_MODE and LLAMA_SERVER_ROUTER_PORT change how the engine listens.
_HIDDEN = (*SAGEMAKER_PREFIXES, ENGINE_PREFIX, "LLAMA_API_KEY", "AIP_", "LLAMA_SERVER_ROUTER_")
# The engine zeroes its whole KV cache as it starts, which small pages make several times slower.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_SLOT_FLAGS = ("--slot-save-path", "--slot-prompt-similarity")
_SPARE_THREADS = 4  # for health checks, scrapes and connections that are closing


def engine_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Remove the engine's settings from the environment, so that only the plan configures it."""
    return _HUGE_PAGES | {k: v for k, v in environ.items() if not k.startswith(_HIDDEN)}


def build_plan(
    engine: ResolvedEngine,
    socket: str,
    prompt_folder: str,
    defaults: Sequence[Choice],
    memory_parts: Mapping[str, Mapping[str, int]],
) -> EnginePlan:
    """`defaults` apply only where the user set nothing."""
    flags, files, api_keys = engine.flags, engine.files, engine.api_keys
    command = _Command(flags)
    command.offer(*defaults)
    visible, names = _confinement(engine)
    if names:
        command.offer(Choice("--device", (names,), f"this replica's {', '.join(engine.devices)}"))
    if saves_prompts := _can_save_prompts(engine):
        why = "the engine would otherwise empty a slot before it is saved"
        command.offer(
            Choice("--slot-save-path", (prompt_folder,), "where prefilled prompts are saved"),
            Choice("--no-cache-idle-slots", (), why),
        )
    hears = files.projector is not None and files.projector.metadata.get("clip.has_audio_encoder")
    if caches_if_asked := bool(hears) and flags.get("--cache-prompt") is None:
        why = "a transcription could reuse another caller's prompt, so only other requests ask to"
        command.offer(Choice("--no-cache-prompt", (), why))
    planned = EngineFlags(flags.options, command.given)
    slots = slot_count(planned)
    connections = 2 * slots + 16
    if (asked := planned.number("--threads-http") or 0) > 0:
        connections = max(1, min(connections, asked - 1))
    why = f"above the {connections} connections that the gateway may hold"
    command.offer(
        Choice("--threads-http", (str(connections + _SPARE_THREADS),), why),
        Choice("--host", (socket,), "a private socket, which only the gateway reaches"),
        Choice("--metrics", (), "the gateway's /metrics and its watchdog read them"),
    )
    if api_keys:
        origins = map(flags.origin, filter(flags.on, ("--api-key", "--api-key-file")))
        why = f"set by {', '.join(origins)}"
        command.offer(Choice("--api-key", tuple(map(_quoted, api_keys)), why))

    arguments, secrets, choices = command.render()
    declared = {option.variable for option in flags.options} - {"HF_TOKEN"}
    env = {name: value for name, value in engine.env.items() if name not in declared}
    env |= visible | secrets
    shared, pool, context = _cache(planned, files)
    if not (engine.estimates or planned.number("--ctx-size")):
        pool = context = None  # The engine may shorten the default context.
    embeds, reranks = modes(flags, files.model)
    # Separate caches need adjacent slots, and a shared one that keeps idle tokens needs few slots.
    gains_by_placing = saves_prompts or not shared
    return EnginePlan(
        launch=LaunchPlan((str(engine.binary.path), *arguments), env, socket),
        files=files,
        other_files=engine_files(flags),
        adapters=engine.adapters,
        choices=tuple(choices),
        shared_cache=shared,
        cache_tokens=pool if shared and pool != context else None,
        connections=connections,
        embeds=embeds,
        reranks=reranks,
        api_keys=api_keys,
        devices=tuple(gpu.name for gpu in engine.gpus),
        threads=max(0, planned.number("--threads") or 0),
        slots=slots,
        context=context,
        places_requests=slots > 1 and gains_by_placing and _can_choose_slot(flags, planned),
        saves_prompts=saves_prompts,
        caches_if_asked=caches_if_asked,
        caches_named_slots=_can_choose_slot(flags, planned),
        memory_parts=memory_parts,
    )


def _confinement(engine: ResolvedEngine) -> tuple[dict[str, str], str]:
    """Return the variables and the --device that keep a replica on its own GPUs.

    A process takes some hundred MiB of every CUDA card whose memory it asks about, so the other
    cards are hidden from it. It then numbers its own from 0.
    """
    is_cuda = all(gpu.backend == "CUDA" for gpu in engine.gpus)
    if (
        not (engine.devices and is_cuda) or "GGML_CUDA_DEVICES" in engine.env
    ):  # That makes up cards.
        return {}, ",".join(engine.devices)
    cards = [name.removeprefix("CUDA") for name in engine.devices]
    if visible := engine.env.get(VISIBLE_DEVICES):
        cards = [visible.split(",")[int(card)].strip() for card in cards]
    return {VISIBLE_DEVICES: ",".join(cards)}, ",".join(f"CUDA{n}" for n in range(len(cards)))


def _can_save_prompts(engine: ResolvedEngine) -> bool:
    flags, model = engine.flags, engine.files.model
    caching = flags.get("--cache-prompt")
    turned_off = flags.number("--cache-ram") == 0 or (caching is not None and not caching.on)
    # A file lacks the draft model's state, so nothing could be drafted for a restored prompt. It
    # also lacks what has left a sliding window. With --swa-full the engine does not notice that,
    # and answers differently.
    drafts = engine.files.draft or draft_types(engine)
    return (
        "--slot-save-path" in flags.options
        and not (drafts or flags.on("--swa-full"))
        and not any(modes(flags, model))
        and not any(map(flags.get, _SLOT_FLAGS))
        and not turned_off
    )


def _can_choose_slot(user: EngineFlags, planned: EngineFlags) -> bool:
    """Whether the gateway can pick each request's slot without losing cached prompts.

    Only engines new enough to have --kv-unified-per-slot restore a cached prompt into a chosen
    slot. A user who sets a slot flag wants the engine to choose.
    """
    return (
        "--kv-unified-per-slot" in planned.options
        and planned.number("--cache-ram") != 0
        and not any(map(user.get, _SLOT_FLAGS))
    )


class _Command:
    """The user's settings, and the gateway's choices for what they leave open."""

    def __init__(self, user: EngineFlags) -> None:
        self._options = user.options
        self.given = {o: s for o, s in user.given.items() if not _belongs_to_gateway(s)}
        self._reasons = {o: f"set by {s.origin}" for o, s in self.given.items()}

    def offer(self, *choices: Choice) -> None:
        for choice in choices:
            if (option := self._options.by_name.get(choice.flag)) is None:
                continue  # this engine is older than the flag
            if (own := self.given.get(option)) is None:
                on = choice.flag not in option.negations
                self.given[option] = Setting(option, "", choice.values, on=on, name=choice.flag)
                self._reasons[option] = choice.reason
            elif choice.flag == "--ctx-size":  # sizing multiplies the user's value by the slots
                self.given[option] = replace(own, values=choice.values)
                self._reasons[option] = f"{choice.reason} by {own.origin}"

    def render(self) -> tuple[list[str], dict[str, str], list[Choice]]:
        """Return the arguments, the variables that carry secrets, and the choices for `plan`."""
        arguments, secrets, choices = [], {}, []
        for option, setting in self.given.items():
            secret = option.among(SECRETS)
            for values in occurrences(setting):
                if secret and option.variable:
                    secrets[option.variable] = values[0]
                else:
                    arguments += [setting.flag, *values]
                shown = (MASK,) if secret else values
                choices.append(Choice(setting.flag, shown, self._reasons[option]))
        return arguments, secrets, choices


def _belongs_to_gateway(setting: Setting) -> bool:
    if setting.option.flag == "--threads-http":
        return int(setting.values[0]) < 1  # a value below 1 asks for the default
    return setting.option.among(_GATEWAY_FLAGS)


def occurrences(setting: Setting) -> list[tuple[str, ...]]:
    """Return the values for each time that the setting's flag appears in the command."""
    if setting.option.among(COMMA_LISTS):
        return [(",".join(setting.values),)]
    if setting.option.among(REPEATABLE):
        return [(value,) for value in setting.values]
    return [setting.values]


def _quoted(key: str) -> str:
    """Quote a key as one field of the engine's comma-separated list."""
    return '"{}"'.format(key.replace('"', '""')) if "," in key or key.startswith('"') else key


def _cache(planned: EngineFlags, files: ModelFiles) -> tuple[bool, int | None, int | None]:
    """Predict the KV cache: whether slots share it, its total tokens, and one request's tokens.

    The sizes are None where the engine will choose them.
    """
    slots, unified = slot_count(planned), is_unified(planned)
    trained = trained_context(files.model, planned)
    per_slot = max(planned.number("--kv-unified-per-slot") or 0, 0)
    total = planned.number("--ctx-size")
    if total is None and per_slot:
        total = per_slot * slots
    elif not total and (unified or slots == 1):
        total = trained
    shared = unified and not (files.model and is_encoder(files.model))
    if not total:
        return shared, None, None
    part = padded(total) if unified else padded(padded(total) // slots)
    return shared, padded(total), min(filter(None, (part, per_slot, trained)))
