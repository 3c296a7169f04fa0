"""The flags that follow from the model files: their paths, the alias and the serving mode."""

import hashlib
from pathlib import Path
from urllib.parse import urlsplit

from llama_supervisor.flags.read import EngineFlags
from llama_supervisor.models.types import Kind, Model
from llama_supervisor.plan.types import Choice, ResolvedEngine


def model_choices(engine: ResolvedEngine) -> list[Choice]:
    flags, files = engine.flags, engine.files
    found = {"--model": files.model, "--mmproj": files.projector, "--model-draft": files.draft}
    choices = [Choice(flag, (str(f.path),), f.reason) for flag, f in found.items() if f]
    if model := files.model:
        choices += _mode(flags, model)
        # The engine splits an alias at commas.
        choices.append(Choice("--alias", (model.name.replace(",", "_"),), "the model's name"))
    if files.draft and _is_plain_draft(files.draft) and _offers(flags, "draft-simple"):
        why = "newer engines load a draft model but do not use it without this"
        choices.append(Choice("--spec-type", ("draft-simple",), why))
    if engine.downloads and (url := flags.text("--model-url")):
        choices += _url_choices(url, engine.downloads)
    return choices


def _url_choices(url: str, downloads: Path) -> list[Choice]:
    """Given only --model-url, the engine would start as a router."""
    parts = urlsplit(url)
    name = Path(parts.path).name or "model.gguf"
    digest = hashlib.sha256(f"{parts.hostname}{parts.path}".encode()).hexdigest()[:12]
    return [
        Choice("--model", (str(downloads / f"{digest}-{name}"),), "where the download is saved"),
        Choice("--alias", (name,), "the name in the model's URL"),
    ]


def modes(flags: EngineFlags, model: Model | None) -> tuple[bool, bool]:
    """Whether the engine will embed, and whether it will rerank."""
    kind = model.kind if model else None
    pooling = flags.text("--pooling") or ("rank" if kind is Kind.RERANKER else None)
    pooled = flags.on("--embeddings") or kind in (Kind.EMBEDDING, Kind.RERANKER)
    reranks = flags.on("--reranking") or (pooled and pooling == "rank")
    return pooled and not reranks, reranks


def _mode(flags: EngineFlags, model: Model) -> list[Choice]:
    embeds, reranks = modes(flags, model)
    why = f"the model's header marks it as {model.kind}"
    if reranks and model.kind is Kind.RERANKER:
        return [Choice("--reranking", (), why)]
    if embeds or (reranks and not flags.on("--reranking")):
        return [Choice("--embeddings", (), why)]
    return []


def _is_plain_draft(draft: Model) -> bool:
    """The engine recognises draft heads by itself, but not a small ordinary model."""
    architecture = draft.metadata.get("general.architecture")
    is_head = architecture in ("dflash", "eagle3") or str(architecture).endswith("assistant")
    return not is_head and not draft.metadata.get(f"{architecture}.nextn_predict_layers")


def _offers(flags: EngineFlags, speculation: str) -> bool:
    return "--spec-type" in flags.options and speculation in flags.options["--spec-type"].hint
