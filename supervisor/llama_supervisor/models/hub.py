"""Models from the Hugging Face Hub, kept in the Hub's own cache layout, which other tools share."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from huggingface_hub import constants

from llama_supervisor.cache import cache_dir, writable
from llama_supervisor.errors import StartupError
from llama_supervisor.models.convert import convert_checkpoint
from llama_supervisor.models.diagnose import USE_LLAMA_CPP, listed
from llama_supervisor.models.files import first_shard
from llama_supervisor.models.hub_client import HubClient, Listing
from llama_supervisor.models.listing import (
    all_shards,
    checkpoint_files,
    ggufs_by_name,
    is_checkpoint,
    pick_quant,
    projector_for,
)
from llama_supervisor.models.sources import HubSource
from llama_supervisor.models.transfer import Transient, download_all, retried
from llama_supervisor.models.types import Fetched, Kind, ModelRequest

log = logging.getLogger(__name__)

_TIMEOUT = 10  # seconds for the Hub to answer
_TIMEOUT_WITH_A_COPY = 3


@dataclass(frozen=True)
class _Choice:
    model: list[str]  # its shards, or a checkpoint's weights
    projector: list[str]
    configs: list[str]  # a checkpoint's other files


def fetch_hub(source: HubSource, kind: Kind, request: ModelRequest, projector: bool) -> Fetched:
    def choose(names: list[str]) -> _Choice:
        return _choose(source, names, kind, projector)

    folders = _cache_folders(source.repo)
    copy = _cached_copy(folders, source.revision, choose)
    if request.offline or constants.HF_HUB_OFFLINE:
        if copy is None:
            raise StartupError(
                f"{source.repo} is not in {folders[0]}, and offline mode is on. "
                "Start once without --offline and HF_HUB_OFFLINE, or give a local file."
            )
        return _fetched(source, *copy)
    client = HubClient(source, request.hf_token)
    if copy is None:
        listing = retried(lambda: client.listing(_TIMEOUT))
    else:
        try:
            listing = client.listing(_TIMEOUT_WITH_A_COPY)
        except (StartupError, Transient) as error:
            log.warning("Using the cached copy of %s. %s", source.repo, error)
            return _fetched(source, *copy)
    choice = choose(listing.names)
    if copy and copy[0].name == listing.commit and copy[1] == choice:
        return _fetched(source, *copy)
    return _download(client, listing, choice, folders)


def _choose(source: HubSource, names: list[str], kind: Kind, projector: bool) -> _Choice:
    path, repo = source.path, source.repo
    by_base_name = [name for name in names if PurePosixPath(name).name == path]
    inside = [name for name in names if name.startswith(f"{path}/") or not path]
    if path in names or len(by_base_name) == 1:
        if path.endswith((".safetensors", ".json")):
            raise StartupError(f"{path} in {repo} is not GGUF. Name the repository alone.")
        name = first_shard(path if path in names else by_base_name[0])
    elif ggufs := ggufs_by_name(inside, kind):
        name = pick_quant(ggufs, source.quant, repo)
    elif kind is not Kind.PROJECTOR and not path and is_checkpoint(names):
        if source.quant.upper() not in ("", "Q8_0"):
            raise StartupError(
                f"{repo} has no {source.quant} quantization: it holds safetensors, which the "
                f"gateway converts to Q8_0 only. Leave out the tag. {USE_LLAMA_CPP}"
            )
        configs, weights = checkpoint_files(names)
        return _Choice(weights, [], configs)
    else:
        wanted = path or ("GGUF projector" if kind is Kind.PROJECTOR else "GGUF model")
        ggufs = ggufs_by_name(names, kind)
        choices = f"Choose one of {listed(ggufs, most=40)}." if ggufs else USE_LLAMA_CPP
        raise StartupError(f"{repo} has no {wanted}. {choices}")
    companion = projector_for(name, names) if projector else None
    companions = all_shards(companion, names, repo) if companion else []
    return _Choice(all_shards(name, names, repo), companions, [])


def _fetched(source: HubSource, snapshot: Path, choice: _Choice) -> Fetched:
    if choice.configs:
        return Fetched(convert_checkpoint(snapshot, source.repo), source.repo)
    projector = snapshot / choice.projector[0] if choice.projector else None
    return Fetched(snapshot / choice.model[0], source.repo, projector)


def _cache_folders(repo: str) -> list[Path]:
    """The usual cache may be read-only, as in an image, so ours stands behind it."""
    usual = os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE
    roots = [Path(usual), cache_dir() / "hub"]
    name = "models--" + repo.replace("/", "--")
    return [root / name for root in roots if not str(root).startswith("~")]  # no home to expand


def _ref(folder: Path, revision: str) -> Path:
    return folder / "refs" / quote(revision).replace("..", "%2E%2E").lstrip("/")


def _cached_copy(
    folders: list[Path], revision: str, choose: Callable[[list[str]], _Choice]
) -> tuple[Path, _Choice] | None:
    for folder in reversed(folders):  # ours, if it is in use, is the newer
        with suppress(OSError, StartupError):
            ref = _ref(folder, revision)
            snapshot = (
                folder / "snapshots" / (ref.read_text().strip() if ref.exists() else ref.name)
            )
            files = (path for path in snapshot.rglob("*") if path.is_file())
            return snapshot, choose(sorted(str(path.relative_to(snapshot)) for path in files))
    return None


def _download(client: HubClient, listing: Listing, choice: _Choice, folders: list[Path]) -> Fetched:
    source, commit = client.source, listing.commit
    usable = (f for f in folders if writable(f) and writable(f.parent / ".locks" / f.name))
    folder = next(usable, folders[-1])
    snapshot = folder / "snapshots" / commit

    def fetch(names: list[str], title: str) -> None:
        downloads = [client.plan_download(name, commit, folder) for name in names]
        download_all(title, folder, downloads, "HF_HOME")
        for name in names:
            retried(partial(client.download, name, commit, folder.parent))

    def fetch_weights() -> Path:
        fetch(choice.model + choice.projector, f"{source.repo}/{choice.model[0]}")
        # The library would move the ref before it downloads, and an offline start could then
        # find a half-filled snapshot. So we download by commit, and move the ref last.
        if source.revision != commit:
            ref, new = _ref(folder, source.revision), folder / f".{os.urandom(8).hex()}"
            ref.parent.mkdir(parents=True, exist_ok=True)
            new.write_text(commit)
            new.replace(ref)
        return snapshot

    if not choice.configs:
        return _fetched(source, fetch_weights(), choice)
    fetch(choice.configs, f"the description of {source.repo}")
    return Fetched(convert_checkpoint(snapshot, source.repo, fetch_weights), source.repo)
