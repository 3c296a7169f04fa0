"""The API keys that callers must present, from `--api-key` and `--api-key-file`."""

import json

from llama_supervisor.errors import StartupError
from llama_supervisor.flags.checks import named_files, split_commas
from llama_supervisor.flags.read import EngineFlags


def read_api_keys(flags: EngineFlags) -> tuple[str, ...]:
    keys = [key for value in flags.values("--api-key") for key in split_commas(value)]
    for path in named_files(flags, "--api-key-file"):
        data = path.read_bytes()
        lines = map(str.strip, data.decode(json.detect_encoding(data), "replace").splitlines())
        listed = [line for line in lines if line and not line.startswith("#")]
        if not listed or "\0" in "".join(listed):  # going on would leave the endpoint open
            raise StartupError(f"The key file {path} holds no API key. Put one on each line.")
        keys += listed
    # A header cannot carry the newline that a mounted secret often ends in.
    keys = list(dict.fromkeys(filter(None, map(str.strip, keys))))
    if (setting := flags.get("--api-key")) and not keys:
        raise StartupError(f"{setting.origin} holds no API key. Give it one, or remove it.")
    if not all(map(str.isprintable, keys)):
        raise StartupError(
            "An API key holds a line break or another control character, which no header can "
            "carry. Separate several keys with commas."
        )
    return tuple(keys)
