"""Which headers cross the gateway."""

from collections.abc import Mapping

from multidict import CIMultiDict, MultiMapping

_NOT_FORWARDED = frozenset(
    (
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        # With this header a stream outlives its caller, and anyone who has the id can replay it.
        "x-conversation-id",
    )
)


def end_to_end(headers: MultiMapping[str]) -> CIMultiDict[str]:
    dropped = _NOT_FORWARDED
    for value in headers.getall("Connection", ()):
        if value not in ("close", "keep-alive"):  # It names more fields of this connection.
            dropped = dropped.union(value.lower().replace(" ", "").split(","))
    return CIMultiDict([each for each in headers.items() if each[0].lower() not in dropped])


def media_type_of(headers: Mapping[str, str]) -> str:
    return headers.get("Content-Type", "").partition(";")[0].strip().lower()
