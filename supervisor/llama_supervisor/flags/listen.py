"""Read the gateway's host and port without the engine's `--help`, since the gateway binds first."""

from collections.abc import Mapping, Sequence

from llama_supervisor.errors import StartupError
from llama_supervisor.flags.argv import is_flag, split_item

DEFAULT_PORT = 8080


def listen_address(arguments: Sequence[str], environ: Mapping[str, str]) -> tuple[str | None, int]:
    """Return the `--host` argument, if there is one, and the port."""
    words = [word for item in arguments for word in split_item(item)]
    host = _last_value(words, "--host") or None
    ports = {
        "SAGEMAKER_BIND_TO_PORT": environ.get("SAGEMAKER_BIND_TO_PORT", ""),
        "--port": _last_value(words, "--port"),
        "SM_LLAMA_CPP_PORT": environ.get("SM_LLAMA_CPP_PORT", ""),
        "SM_LLAMACPP_PORT": environ.get("SM_LLAMACPP_PORT", ""),
    }
    for origin, text in ports.items():
        if text := text.strip():
            if not (text.isdecimal() and len(text) <= 5 and int(text) <= 65535):
                raise StartupError(f"{origin} is {text!r}. Set it to a port number, such as 8080.")
            return host, int(text)
    return host, DEFAULT_PORT


def _last_value(words: list[str], flag: str) -> str:
    value = ""
    for word, following in zip(words, [*words[1:], None], strict=False):
        if word == flag:
            if following is None or is_flag(following):
                raise StartupError(f"{flag} needs a value after it.")
            value = following.strip()
    return value
