"""Find the model, projector and draft that a request names, fetching them if need be.

The process that runs this may be killed at any moment, so whatever it writes is renamed into
place. The modules for the Hub and S3 are imported only when a model comes from there.
"""

import errno
import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from llama_supervisor.errors import StartupError
from llama_supervisor.models.convert import convert_checkpoint
from llama_supervisor.models.files import fits, load_model
from llama_supervisor.models.folder import Survey, first_of, survey
from llama_supervisor.models.sources import HubSource, S3Source, Source, parse_hub, parse_source
from llama_supervisor.models.types import Fetched, Kind, Model, ModelFiles, ModelRequest

log = logging.getLogger(__name__)

SAGEMAKER_FOLDER = Path("/opt/ml/model")

_HOW_TO_NAME_ONE = (
    "Put a GGUF file in the model folder, or name a file, folder, Hugging Face repository or "
    "s3:// address after `serve` or in SM_LLAMA_CPP_MODEL."
)
_WHERE_IT_BELONGS = {
    Kind.PROJECTOR: "a projector. Give it in SM_LLAMA_CPP_MMPROJ, beside the model that it serves",
    Kind.ADAPTER: "an adapter. Give it in SM_LLAMA_CPP_LORA, beside the model that it adapts",
}


def resolve_models(request: ModelRequest) -> ModelFiles:
    """Return the request's files. This blocks while it downloads or converts."""
    try:
        return _Resolver(request).resolve()
    except OSError as error:
        remedy = "Check that path's permissions and its mount."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            remedy = "Make room, or point XDG_CACHE_HOME and HF_HOME at another disk."
        raise StartupError(f"Cannot prepare the model: {error}. {remedy}") from None


class _Resolver:
    def __init__(self, request: ModelRequest) -> None:
        self._request = request
        self._folder = SAGEMAKER_FOLDER
        if request.model_dir:
            self._folder = Path(request.model_dir.value.strip()).absolute()
        self._wants_projector = request.find_projector and request.projector is None
        # These are parsed now, so that a typo in them is reported before the model is downloaded.
        self._draft = request.draft and parse_source(request.draft, self._folder)
        self._projector = request.projector and parse_source(request.projector, self._folder)

    def resolve(self) -> ModelFiles:
        request = self._request
        model, projector = self._main_model()
        draft = None
        if request.projector and self._projector:
            projector, _ = self._load(self._projector, request.projector.origin, Kind.PROJECTOR)
            if model and fits(projector, model) is False:
                raise StartupError(
                    f"{projector.path} is the projector of another model than {model.path}: their "
                    f"widths differ. Set {request.projector.origin} to the one published with it."
                )
        if request.draft and self._draft:
            draft, _ = self._load(self._draft, request.draft.origin, Kind.GENERATIVE)
        return ModelFiles(model, projector, draft)

    def _main_model(self) -> tuple[Model | None, Model | None]:
        """The model, and the projector that came with it."""
        request = self._request
        if request.model:
            return self._main(parse_source(request.model, self._folder), request.model.origin)
        if request.model_dir and ("://" in request.model_dir.value or self._folder.is_file()):
            return self._main(parse_source(request.model_dir, Path()), request.model_dir.origin)
        found = survey(self._folder)
        origin = request.model_dir.origin if request.model_dir else "the model folder"
        remote = request.hf_repo or request.hf_model_id
        if found.of(Kind.GENERATIVE) or not (remote or request.engine_fetches_model):
            model = self._from_folder(found, origin, Kind.GENERATIVE, "SM_LLAMA_CPP_MODEL")
            if remote:
                log.warning(
                    "%s is not used, because %s holds a model.", remote.origin, found.folder
                )
            return model, self._projector_beside(model)
        _warn_of_faults(found)
        if not remote:
            return None, None
        # Other images take a path or an S3 address in HF_MODEL_ID.
        source = parse_hub(remote) if request.hf_repo else parse_source(remote, self._folder)
        if isinstance(source, HubSource) and request.hf_file:
            source = replace(source, path=request.hf_file.strip().strip("/"))
        return self._main(source, remote.origin)

    def _main(self, source: Source, origin: str) -> tuple[Model, Model | None]:
        model, path = self._load(source, origin, Kind.GENERATIVE, self._wants_projector)
        if isinstance(source, Path):
            return model, self._projector_beside(model)
        if path is None:
            return model, None
        projector = load_model(path, "published beside the model")
        if projector.kind is not Kind.PROJECTOR or fits(projector, model) is False:
            _warn_unattached(path, "it does not fit the model")
            return model, None
        return model, projector

    def _load(
        self, source: Source, origin: str, kind: Kind, projector: bool = False
    ) -> tuple[Model, Path | None]:
        """Return the model or projector that `source` names, and a projector fetched with it."""
        if isinstance(source, Path) and source.is_dir():
            return self._from_folder(survey(source), origin, kind, origin), None
        fetched = self._fetch(source, origin, kind, projector)
        reason = origin if isinstance(source, Path) else f"fetched for {origin}"
        model = replace(load_model(fetched.path, reason), name=fetched.name)
        if kind is Kind.PROJECTOR and model.kind is not Kind.PROJECTOR:
            raise StartupError(
                f"{origin} names {model.path}, which is not a projector. "
                "Name the file whose name usually begins with mmproj."
            )
        if kind is not Kind.PROJECTOR and model.kind in _WHERE_IT_BELONGS:
            raise StartupError(
                f"{origin} names {model.path}, which is {_WHERE_IT_BELONGS[model.kind]}."
            )
        return model, fetched.projector

    def _fetch(self, source: Source, origin: str, kind: Kind, projector: bool) -> Fetched:
        if isinstance(source, HubSource):
            from llama_supervisor.models.hub import fetch_hub

            return fetch_hub(source, kind, self._request, projector)
        if isinstance(source, S3Source):
            if find_spec("boto3") is None:
                raise StartupError(
                    f"{origin} is an s3:// address, which needs boto3. "
                    "Install llama-gateway with its `aws` extra."
                )
            from llama_supervisor.models.s3 import fetch_s3

            return fetch_s3(source, kind, projector, origin)
        return Fetched(source, source.name)

    def _from_folder(self, found: Survey, origin: str, kind: Kind, setting: str) -> Model:
        if paths := found.of(kind):
            _warn_of_faults(found)
            path = first_of(self._without_draft(paths), setting)
            return load_model(path, f"found in {found.folder} ({origin})")
        if kind is Kind.PROJECTOR:
            raise StartupError(f"{origin} has no projector. {found.why_empty()} Name its file.")
        if checkpoint := found.checkpoint():
            path = convert_checkpoint(checkpoint, _checkpoint_name(checkpoint))
            return load_model(path, f"converted from {checkpoint} ({origin})")
        advice = "" if found.faults else f" {_HOW_TO_NAME_ONE}"
        raise StartupError(f"No model was found. {found.why_empty()}{advice}")

    def _without_draft(self, paths: list[Path]) -> list[Path]:
        """Leave out the draft model, so that it is not mistaken for the main one in its folder."""
        if not isinstance(draft := self._draft, Path):
            return paths
        return [path for path in paths if not path.is_relative_to(draft)] or paths

    def _projector_beside(self, model: Model) -> Model | None:
        if not self._wants_projector:
            return None
        found = survey(model.path.parent, depth=1)
        paths = found.of(Kind.PROJECTOR)
        if not paths:
            return None
        if len(self._without_draft(found.of(Kind.GENERATIVE))) > 1:
            _warn_unattached(paths[0], "the folder holds several models")
            return None
        for path in paths:
            projector = load_model(path, "found beside the model, and of its width")
            if fits(projector, model):
                return projector
        _warn_unattached(paths[0], "it does not declare the model's width")
        return None


def _checkpoint_name(folder: Path) -> str:
    if folder.parent.name == "snapshots":  # in a Hugging Face cache, the folder's name is a hash
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.resolve().name


def _warn_of_faults(found: Survey) -> None:
    for fault in found.faults:
        log.warning("Passing over a file: %s", fault)


def _warn_unattached(path: Path, why: str) -> None:
    log.warning(
        "The projector is not attached, because %s. SM_LLAMA_CPP_MMPROJ=%s would attach it.",
        why,
        path,
    )
