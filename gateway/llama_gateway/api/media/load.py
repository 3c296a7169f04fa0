"""Bring a request's media into a form that the engine reads, and need not fetch."""

from collections.abc import Iterator

from llama_gateway.api.body import blobs
from llama_gateway.api.job import Job
from llama_gateway.api.media import attachments, images
from llama_gateway.api.media.attachments import Attachment
from llama_gateway.api.media.download import download, is_public
from llama_gateway.api.workers import all_in_order, offload, offload_image
from llama_gateway.errors import GatewayError
from llama_gateway.serving.types import Features

PROJECTOR_REMEDY = (
    "Serve a model that does, with its mmproj file beside it or in SM_LLAMA_CPP_MMPROJ."
)
_AT_ONCE = 4


class Loader:
    """Loads the media of one request. A TIFF's further pages count towards its limit of items."""

    def __init__(self, items: int) -> None:
        self._count = items

    async def image(self, job: Job, source: str | bytes) -> list[str]:
        """A URI for each page."""
        if isinstance(source, str) and source.startswith("file://"):
            return [source]  # The engine allows these only below its --media-path.
        pages = images.pages(await _read(job, source))
        uris: list[str] = []
        while uri := await offload_image(_next_uri, pages):
            if uris:
                self._count += 1
                attachments.check_count(self._count)
            if uri == source:
                uri = source  # Keep one copy of the string, not two.
            else:
                job.reserve(len(uri))
            uris.append(uri)
        return uris

    async def attachment(self, job: Job, attachment: Attachment, features: Features) -> list[str]:
        source, medium = attachment.source, attachment.medium
        if features.llama and not (features.audio if medium == "audio" else features.vision):
            message = f"This model takes no {medium} input. {PROJECTOR_REMEDY}"
            raise GatewayError(400, "media_not_supported", message)
        if not source:
            message = "This part holds no file. Give it a data URI, base64 or a URL."
            raise GatewayError(400, "invalid_media", message)
        if features.llama and medium == "image":
            return await self.image(job, source)
        if features.llama and medium == "audio" and not source.startswith("file://"):
            data = await _read(job, source)
            return [await offload(len(data), attachments.audio_uri, data)]
        if not attachments.is_url(source):
            return [source]  # The engine decodes video and reads file:// itself.
        data = await _read(job, source)
        return [await offload(len(data), blobs.data_uri, data, f"{medium}/unknown")]


async def inline(job: Job, found: list[Attachment], features: Features) -> bool:
    """Load every attachment into its document, and say whether that changed it."""
    if not features.llama:  # Another server has its own formats, but must not fetch URLs.
        found = [each for each in found if attachments.is_url(each.source)]
    loader = Loader(len(found))

    async def load(attachment: Attachment) -> list[str]:
        try:
            return await loader.attachment(job, attachment, features)
        except GatewayError as error:
            if error.status != 400:
                raise
            message = f"{attachment.place}: {error.message}"
            raise GatewayError(400, error.code, message, param=attachment.place) from None

    sources = await all_in_order(load, found, _AT_ONCE)
    return await offload(job.size, attachments.replace, found, sources)


async def _read(job: Job, source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    if attachments.is_url(source):
        allowed = (lambda _: True) if job.settings.allow_private_media else is_public
        return await download(source, allowed, job.reserve)
    if source.startswith("s3://"):
        message = "An s3:// address cannot be fetched. Send a presigned https URL, or base64."
        raise GatewayError(400, "media_fetch_failed", message)
    return await offload(len(source), blobs.decode, source)


def _next_uri(pages: Iterator[bytes]) -> str | None:
    page = next(pages, None)
    return None if page is None else blobs.data_uri(page)
