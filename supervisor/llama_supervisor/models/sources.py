"""Tell what a reference names: a path on disk, a Hub repository or a place in S3."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from llama_supervisor.errors import StartupError
from llama_supervisor.models.diagnose import listed, unreadable
from llama_supervisor.models.types import Reference

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/pr/\d+|[^/?#]+)"
_HUB_ID = re.compile(rf"(?:hf\.co/|huggingface\.co/)?{_REPO}(?::(?P<quant>[\w.-]+))?/?", re.ASCII)
_HUB_URIS = (
    re.compile(rf"hf://{_REPO}(?:[:@]{_REVISION})?(?:/(?P<path>.*))?", re.ASCII),
    re.compile(
        rf"https://(?:huggingface|hf)\.co/{_REPO}"
        rf"(?:/(?:resolve|blob|tree)/{_REVISION}(?:/(?P<path>[^?#]*))?)?/?(?:[?#].*)?",
        re.ASCII,
    ),
)
_S3_URI = re.compile(r"s3://(?P<bucket>[^/\s]+)(?:/(?P<key>.*))?")
_FORMS = (
    "a GGUF file, a folder, owner/repo[:QUANT], hf://owner/repo[:revision][/file.gguf] "
    "or s3://bucket/key"
)


@dataclass(frozen=True)
class HubSource:
    repo: str
    revision: str = "main"
    path: str = ""  # a file or a folder in the repository
    quant: str = ""


@dataclass(frozen=True)
class S3Source:
    bucket: str
    key: str  # an object or a prefix


Source = Path | HubSource | S3Source


def parse_source(reference: Reference, model_dir: Path) -> Source:
    """A path that exists on disk wins over a Hub id of the same spelling."""
    value = reference.value.strip()
    if "://" in value and not value.startswith("file://"):
        return _parse_uri(value, reference.origin)
    path = Path(os.path.expanduser(value.removeprefix("file://")))  # noqa: PTH111 (Path may raise)
    places = list(dict.fromkeys([path.absolute(), (model_dir / path).absolute()]))
    for place in places:
        if value and os.path.lexists(place):
            return place
    if _HUB_ID.fullmatch(value) and not value.lower().endswith(".gguf"):
        return parse_hub(reference)
    for folder in filter(os.path.isdir, places[-1].parents):
        if not os.access(folder, os.X_OK):  # a folder that may not be entered hides the path
            raise StartupError(unreadable(folder, PermissionError()))
    raise StartupError(
        f"{reference.origin} is {value!r}, but there is no {' or '.join(map(str, places))}. "
        f"{_neighbours(places[-1])}Give {_FORMS}."
    )


def parse_hub(reference: Reference) -> HubSource:
    value = reference.value.strip()
    if match := _HUB_ID.fullmatch(value):
        quant = match["quant"] or ""
        return HubSource(match["repo"], quant="" if quant == "latest" else quant)
    for pattern in _HUB_URIS:
        if match := pattern.fullmatch(value):
            path = (match["path"] or "").strip("/")
            path = unquote(path) if value.startswith("https") else path
            return HubSource(match["repo"], unquote(match["revision"] or "main"), path)
    raise StartupError(
        f"{reference.origin} is {value!r}, which names no Hugging Face repository. "
        "Write owner/repo[:QUANT] or hf://owner/repo[:revision][/file.gguf]."
    )


def _parse_uri(value: str, origin: str) -> HubSource | S3Source:
    if match := _S3_URI.fullmatch(value):
        return S3Source(match["bucket"], match["key"] or "")
    if value.startswith("hf://") or _HUB_URIS[1].fullmatch(value):
        return parse_hub(Reference(value, origin))
    scheme = value.partition("://")[0]  # the rest may hold a signature, so it is never shown
    other = " For a web address use SM_LLAMA_CPP_MODEL_URL." if scheme.startswith("http") else ""
    raise StartupError(
        f"{origin} is a {scheme}:// address that the gateway cannot fetch. Give {_FORMS}.{other}"
    )


def _neighbours(path: Path) -> str:
    try:
        names = sorted(each.name for each in path.parent.iterdir())
    except (OSError, ValueError):
        return ""
    names = [name for name in names if name.lower().endswith(".gguf") and name[0] != "."]
    return f"{path.parent} holds {listed(names)}. " if names else ""
