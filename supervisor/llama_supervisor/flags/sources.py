"""Turn the flags that name models into a request for their files."""

import logging
import re
from collections.abc import Mapping

from llama_supervisor.booleans import parse_boolean
from llama_supervisor.flags.options import Option
from llama_supervisor.flags.read import EngineFlags
from llama_supervisor.models.types import ModelFiles, ModelRequest, Reference

log = logging.getLogger(__name__)

_DRAFT_FLAGS = ("--model-draft", "--draft-model-dir", "--hf-repo-draft")
# The gateway resolves these flags itself, and gives the engine the paths of the files.
SOURCE_FLAGS = ("--model", "--model-dir", "--hf-repo", "--hf-file", "--mmproj", *_DRAFT_FLAGS)


def fetches_model(option: Option) -> bool:
    """Whether the option has the engine download a model by itself."""
    return option.among(("--model-url", "--docker-repo")) or "can download weights" in option.help


def model_request(flags: EngineFlags, environ: Mapping[str, str], primary: bool) -> ModelRequest:
    def reference(flag: str) -> Reference | None:
        setting = flags.get(flag)
        return Reference(setting.values[0], setting.origin) if setting else None

    model_id = environ.get("HF_MODEL_ID", "").strip() if primary else ""
    automatic = flags.get("--mmproj-auto")
    wants_projector = automatic is None or automatic.on
    return ModelRequest(
        model=reference("--model"),
        model_dir=reference("--model-dir"),
        hf_repo=reference("--hf-repo"),
        hf_file=flags.text("--hf-file"),
        hf_model_id=Reference(model_id, "HF_MODEL_ID") if model_id else None,
        projector=reference("--mmproj") if wants_projector else None,
        find_projector=wants_projector and not flags.on("--mmproj-url"),
        draft=next(filter(None, map(reference, _DRAFT_FLAGS)), None),
        spec_types=tuple(re.findall(r"[\w-]+", ",".join(flags.values("--spec-type")))),
        engine_fetches_model=any(map(fetches_model, flags.given)),
        hf_token=flags.text("--hf-token") or environ.get("HF_TOKEN") or None,
        offline=flags.on("--offline") or hub_is_offline(environ),
    )


def hub_is_offline(environ: Mapping[str, str]) -> bool:
    return bool(parse_boolean(environ.get("HF_HUB_OFFLINE", "")))


def without_sources(flags: EngineFlags, files: ModelFiles) -> EngineFlags:
    """Drop the flags that name model sources, now that the files have been found."""
    kept = {}
    for option, setting in flags.given.items():
        if files.model and fetches_model(option):
            log.warning("%s is ignored, since %s comes first.", setting.origin, files.model.path)
        elif not option.among(SOURCE_FLAGS) or (option.flag == "--model" and not files.model):
            kept[option] = setting
    return EngineFlags(flags.options, kept)
