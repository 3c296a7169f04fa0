"""The declarations of models: the command line's, and those of the TOML file."""

import difflib
import json
import os
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from llama_supervisor.booleans import parse_boolean
from llama_supervisor.errors import StartupError

MAIN = "main"

_RESERVED = {"/", "/ping", "/health", "/invocations", "/metrics", "/execution-parameters"}
_RESERVED |= {"/v1", "/v1/health", "/v1/models", "/models"}
_KEYS = {
    "model": ("routes", "arguments", "optional"),
    "command": ("routes", "form_routes", "slots", "health", "port", "env", "optional"),
    "url": ("routes", "form_routes", "slots", "api_key_env", "optional"),
}


@dataclass(frozen=True)
class ModelSpec:
    """A llama-server, unless `command` or `url` is set."""

    name: str
    folder: Path = Path()  # Relative paths resolve against the TOML file's folder.
    is_default: bool = False  # It reads SM_LLAMA_CPP_*, and serves the routes that are left.
    routes: tuple[str, ...] = ()
    form_routes: tuple[str, ...] = ()
    model: str | None = None
    arguments: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    health: str = "/health"
    port: int | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    slots: int = 1
    optional: bool = False  # The gateway starts, and stays healthy, without it.

    @property
    def is_engine(self) -> bool:
        return not (self.command or self.url)

    def mentions(self, placeholder: str) -> bool:
        return any(placeholder in text for text in (*self.command, *self.env.values()))


def declared_models(arguments: Sequence[str], file: str | None) -> list[ModelSpec]:
    """No file is read unless a setting names it, so a model folder can never start a command."""
    main = ModelSpec(MAIN, is_default=True, arguments=tuple(arguments))
    return [main, *(load_config(file) if file else ())]


def load_config(file: str) -> list[ModelSpec]:
    path = Path(file).expanduser().absolute()
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        # TOML refuses the line ends and the final Ctrl-Z that some Windows tools write.
        document = tomllib.loads(re.sub(r"\r+\n?", "\n", text).rstrip("\x1a"))
        tables = document.pop("backends", None)
        if document or not isinstance(tables, dict) or not tables:
            found = f", not as {next(iter(document))!r}" if document else ""
            raise ValueError(f"declare each backend in a table such as [backends.speech]{found}")
        backends = [_backend(name, table, path.parent) for name, table in tables.items()]
    except OSError as error:
        problem = f"it cannot be read ({error.strerror}). Correct the path or unset the variable"
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not UTF-8. Save the file as UTF-8"
    except tomllib.TOMLDecodeError as error:
        problem = f"it is not valid TOML: {error}. Strings need straight quotes, and a backslash "
        problem += "needs 'single' ones"
    except ValueError as error:
        problem = str(error)
    else:
        return backends
    raise StartupError(f"LLAMA_GATEWAY_CONFIG names {path}, but {problem}.")


def _backend(name: str, table: object, folder: Path) -> ModelSpec:
    where = f"in [backends.{name}]"
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,31}", name, re.ASCII) or name == MAIN:
        raise ValueError(f"{where} the name must be up to 32 letters, digits or .-_, and not main")
    kinds = [kind for kind in _KEYS if isinstance(table, dict) and kind in table]
    if not isinstance(table, dict) or len(kinds) != 1:
        raise ValueError(f"{where} exactly one of model, command and url must be set")
    allowed = (kinds[0], *_KEYS[kinds[0]])
    values = {}
    for key, value in table.items():
        if key not in allowed:
            near = difflib.get_close_matches(key, allowed, n=1)
            remedy = f"Did you mean {near[0]}" if near else f"Use {', '.join(allowed)}"
            raise ValueError(f"{where} {key} is not a key of a {kinds[0]} backend. {remedy}")
        try:
            values[key] = _READERS[key](value)
        except ValueError as wanted:
            raise ValueError(f"{where} {key} must be {wanted}") from None
    if variable := values.pop("api_key_env", None):
        values["api_key"] = key = os.environ.get(variable, "").strip()
        if not (key and key.isprintable()):
            raise StartupError(
                f"[backends.{name}] takes its key from {variable}, which is not set to one line "
                "of text. Set it, or remove api_key_env."
            )
    backend = ModelSpec(name, folder, **values)
    if not (backend.model or backend.routes or backend.form_routes):
        raise ValueError(f'{where} routes is missing. Add, say, routes = ["/v1/audio/speech"]')
    placeholders = backend.mentions("{port}") or backend.mentions("{socket}")
    if backend.command and not (backend.port or placeholders):
        raise ValueError(f"{where} the command must take {{port}} or {{socket}}, or port be set")
    return backend


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a string")
    return value.strip()


def _scalar(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("made of strings and numbers")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _words(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError:
            raise ValueError("a string whose quotes are closed") from None
    if not isinstance(value, list):
        raise ValueError("a list of strings")
    return tuple(map(_scalar, value))


def _command(value: object) -> tuple[str, ...]:
    if not (words := _words(value)):
        raise ValueError("a program and its arguments")
    return words


def _path(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"/|(/[\w-][\w.-]*)+/?", value, re.ASCII):
        raise ValueError("a path that begins with /, without spaces or escapes")
    return value


def _routes(value: object) -> tuple[str, ...]:
    paths = tuple(_path(word).rstrip("/") or "/" for word in _words(value))
    if taken := set(paths).intersection(_RESERVED):
        raise ValueError(f"without {taken.pop()}, which the gateway answers itself")
    return paths


def _number(value: object) -> int:
    if not str(value).isdecimal() or not 0 < int(str(value)) < 65536:
        raise ValueError("a whole number from 1 to 65535")
    return int(str(value))


def _switch(value: object) -> bool:
    if (switch := parse_boolean(str(value))) is None:
        raise ValueError("true or false")
    return switch


def _env(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError('a table, such as { NAME = "value" }')
    return {name: _scalar(text) for name, text in value.items()}


def _url(value: object) -> str:
    url = urlsplit(_text(value))
    try:
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or url.query or url.fragment or url.username:
        raise ValueError("like http://host:port, with any key given by api_key_env")
    return url.geturl().rstrip("/")


_READERS: dict[str, Any] = {
    "model": _text,
    "arguments": _words,
    "command": _command,
    "url": _url,
    "routes": _routes,
    "form_routes": _routes,
    "slots": _number,
    "health": _path,
    "port": _number,
    "env": _env,
    "optional": _switch,
    "api_key_env": _text,
}
