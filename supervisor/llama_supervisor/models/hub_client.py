"""Call the Hugging Face Hub, and turn each failure into a message with cause and remedy."""

import errno
import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from llama_supervisor.cache import cache_dir, writable
from llama_supervisor.errors import StartupError
from llama_supervisor.models.ownership import write_receipt
from llama_supervisor.models.sources import HubSource
from llama_supervisor.models.transfer import Download, TransientError, damaged, with_retries

_SAFE_NAME = re.compile(r"\w[\w.-]*")


class HubClient:
    def __init__(self, source: HubSource, token: str | None) -> None:
        self.source = source
        self._endpoint = (os.environ.get("MODEL_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        try:
            self._token = (token or hub.get_token() or "").strip()
        except OSError:  # the token file is in another user's home folder
            self._token = ""
        self._api = hub.HfApi(self._endpoint, self._token or False)
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs signed addresses

    def list_files(self, timeout: float) -> tuple[str, list[str]]:
        """Return the commit that the revision names, and the names of its files."""
        with self._explained():
            info = self._api.model_info(
                self.source.repo, revision=self.source.revision, timeout=timeout
            )
        names = sorted(each.rfilename for each in info.siblings or [])
        # The names become paths in the cache, so none may lead out of it.
        names = [name for name in names if not {"", ".."} & set(name.split("/"))]
        return self._safe(info.sha), names

    def plan_download(self, name: str, commit: str, folder: Path) -> Download:
        """Ask for a file's size and checksum. `folder` is the repository's folder in the cache."""
        url = hub.hf_hub_url(self.source.repo, name, revision=commit, endpoint=self._endpoint)
        describe = self._explained()(self._api.get_hf_file_metadata)

        def fetch(scratch: Path, count: Callable[[int], None]) -> Path:
            # The library verifies no checksum, so the file waits outside the cache until we have.
            if not writable(Path(constants.HF_XET_CACHE)):
                os.environ["HF_XET_CACHE"] = str(cache_dir() / "xet")
            bar = _silent_bar(count)
            file = self.download(name, commit, scratch, local_dir=scratch, tqdm_class=bar)
            if not _matches(file, etag):
                raise damaged(f"{name} from {self.source.repo}")
            write_receipt(folder / place, file)
            return file

        metadata = with_retries(lambda: describe(url=url, timeout=10))
        etag = self._safe(metadata.etag)
        # On a volume without links, the cache keeps a file's content in the snapshot itself.
        place = f"blobs/{etag}" if are_symlinks_supported(folder) else f"snapshots/{commit}/{name}"
        return Download(folder / place, metadata.size or 0, fetch)

    def download(self, name: str, commit: str, cache: Path, **options: Any) -> Path:
        """Call `hf_hub_download`. If `cache` has the content, the library only links to it."""
        with self._explained():
            file = self._api.hf_hub_download(
                self.source.repo, name, revision=commit, cache_dir=cache, **options
            )
        return Path(file)

    def _safe(self, identifier: str | None) -> str:
        if not identifier or not _SAFE_NAME.fullmatch(identifier):
            raise StartupError(
                f"{self._endpoint} does not answer as a Hub does. Check HF_ENDPOINT."
            )
        return identifier

    @contextmanager
    def _explained(self) -> Iterator[None]:
        repo = self.source.repo
        try:
            yield
        except errors.HFValidationError:
            raise StartupError(f"{repo} is not a valid repository name. Check it.") from None
        except Exception as error:  # httpx, Xet and the Hub's library share no base class
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            for each in (error, error.__cause__):  # a download wraps the answer to its HEAD
                if isinstance(each, errors.HfHubHTTPError) and each.response.status_code == 429:
                    raise self._rate_limited(each.response.headers) from None
            status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
            if refusal := self._refusal(error, status):
                raise StartupError(refusal) from None
            # The library's own text can hold a signed address.
            cause = f"HTTP {status}" if status else re.sub(r"\?\S+", "", str(error)).split("\n")[0]
            raise TransientError(
                f"Cannot fetch {repo} from {self._endpoint}: {cause or type(error).__name__}",
                "Check the network and HF_ENDPOINT. Where there is no way out, as under "
                "SageMaker's network isolation, put the model in the model folder.",
            ) from None

    def _rate_limited(self, headers: Mapping[str, str]) -> TransientError:
        limit, after = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
        wait = int(after) if after.isdecimal() else 0
        if limit and limit.remaining == 0:
            wait = limit.reset_in_seconds + 1  # the header is in whole seconds
        whose = "with this HF_TOKEN" if self._token else "from this address without HF_TOKEN"
        when = f"in {wait} s" if wait else "later"
        advice = "" if self._token else "set HF_TOKEN for a higher limit, "
        return TransientError(
            f"{self._endpoint} has had too many requests {whose} (HTTP 429)",
            f"Start again {when}, {advice}or put {self.source.repo} in the model folder.",
            wait,
        )

    def _refusal(self, error: BaseException, status: int) -> str | None:
        repo, revision = self.source.repo, self.source.revision
        token = "check that HF_TOKEN may read it" if self._token else "set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"{repo} is gated. Accept its terms at {self._endpoint}/{repo}, and {token}."
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"{repo} has no revision {revision}. After hf://, a colon marks a branch, tag or "
                f"commit. For a quantization, write {repo}:QUANT without hf://."
            )
        if status in (401, 403, 404):
            return (
                f"{repo} is not on disk, and {self._endpoint} does not offer it (HTTP {status}). "
                f"Check the spelling. If the repository is private, {token}."
            )
        return None


def _matches(file: Path, etag: str) -> bool:
    """Verify a file against its ETag: the SHA-256 of a large file, or a small one's Git hash."""
    algorithm = {64: "sha256", 40: "sha1"}.get(len(etag))
    if algorithm is None:  # a mirror's ETag may be no hash; the library has checked the size
        return True
    for prefix in (b"", b"blob %d\0" % file.stat().st_size):
        with file.open("rb") as content:
            start = hashlib.new(algorithm, prefix, usedforsecurity=False)
            if hashlib.file_digest(content, start.copy).hexdigest() == etag:
                return True
    return False


def _silent_bar(count: Callable[[int], None]) -> type[tqdm]:
    """The library reports progress only to a progress bar, whose redrawing would litter a log."""

    class Bar(tqdm):
        _lock = threading.RLock()  # tqdm's own is a semaphore, which a killed process would leak

        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, size: int) -> None:
            count(size)

        def update_transfer(self, size: int) -> None:
            """Without this, Xet opens a second bar and counts each byte twice."""

        def set_transfer_postfix_str(self, text: str, refresh: bool) -> None:
            """Xet calls this on any bar that has update_transfer."""

    return Bar
