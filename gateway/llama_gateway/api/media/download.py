"""Fetch a caller's media URL without letting it reach into the network around us."""

import ipaddress
import socket
from collections.abc import Callable

import aiohttp
from yarl import URL

from llama_gateway import limits
from llama_gateway.errors import GatewayError

_GLOBAL_IPV6 = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Cloud hosts serve metadata here, yet some Python versions call these addresses global.
_RESERVED = [ipaddress.ip_network(each) for each in ("192.0.0.0/24", "168.63.129.16/32")]


def is_public(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:  # The system would still connect to a spelling such as 127.1.
        return False
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address not in _GLOBAL_IPV6 or address.sixtofour or address.teredo:
            return False
    reserved = address.is_multicast or any(address in network for network in _RESERVED)
    return address.is_global and not reserved


async def download(
    url: str, allowed: Callable[[str], bool], reserve: Callable[[int], None]
) -> bytes:
    """GET `url`, connecting only to addresses that are `allowed`.

    The rule is applied where each socket is made. So it sees what a name really resolved to, and
    every redirect.
    """
    refused = False

    def make_socket(info: aiohttp.AddrInfoType) -> socket.socket:
        nonlocal refused
        family, kind, protocol, _, address = info
        if not allowed(str(address[0])):
            refused = True
            raise PermissionError
        return socket.socket(family, kind, protocol)

    try:
        async with (
            aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(socket_factory=make_socket),
                timeout=aiohttp.ClientTimeout(total=limits.FETCH_SECONDS),
                headers={"User-Agent": "llama-gateway", "Accept-Encoding": "identity"},
            ) as session,
            session.get(_parse(url), max_redirects=limits.FETCH_REDIRECTS + 1) as response,
        ):
            return await _read(response, reserve)
    except TimeoutError:
        raise _failed(f"it took more than {limits.FETCH_SECONDS} s") from None
    except aiohttp.TooManyRedirects:
        raise _failed(f"it redirects more than {limits.FETCH_REDIRECTS} times") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if not refused:
            raise _failed(type(error).__name__) from None  # Its text may quote a signed URL.
    message = (
        "The URL leads to a private address. Send the file as base64, or set "
        "LLAMA_GATEWAY_ALLOW_PRIVATE_MEDIA=true on the server."
    )
    raise GatewayError(400, "private_media_url", message)


def _parse(text: str) -> URL:
    if len(text) > 16 * 1024:
        raise _failed("it is too long")
    text = text.strip()
    # A signed URL must go out exactly as it was signed.
    url = URL(text, encoded=text.isascii() and text.isprintable() and " " not in text)
    if url.scheme not in ("http", "https") or not url.host:
        raise _failed("it is not an http or https address")
    return url


async def _read(response: aiohttp.ClientResponse, reserve: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise _failed(f"its server answered {response.status}")
    pieces, size = [], 0
    async for piece in response.content.iter_any():
        size += len(piece)
        if max(size, response.content_length or 0) > limits.FETCH_BYTES:
            raise _failed(f"the file is over {limits.FETCH_BYTES // limits.MIB} MiB")
        reserve(len(piece))
        pieces.append(piece)
    return b"".join(pieces)


def _failed(reason: str) -> GatewayError:
    message = f"The URL could not be fetched: {reason}. Check it, or send the file as base64."
    return GatewayError(400, "media_fetch_failed", message)
