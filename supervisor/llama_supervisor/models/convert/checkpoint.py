"""Read the files of a Transformers checkpoint."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from llama_supervisor.errors import StartupError
from llama_supervisor.models.diagnose import COPY_AGAIN, identify, unreadable
from llama_supervisor.models.listing import is_weights

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Unsupported(Exception):
    """A sound checkpoint that we cannot prove we would convert faithfully. The text says why."""


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def load(self) -> NDArray[np.float32]:
        stored = np.fromfile(
            self.path, _STORED_AS[self.dtype], math.prod(self.shape), offset=self.offset
        ).reshape(self.shape)
        if self.dtype == "BF16":  # the upper half of a float32
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False)

    @property
    def is_float(self) -> bool:
        return self.dtype in _STORED_AS


def read_text(path: Path) -> str:
    """The text of a file that an editor may have saved with a byte-order mark or CRLF."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(unreadable(path, error)) from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        fault = identify(path) or f"{path} is not valid JSON: {error}. Correct it or copy it again."
        raise StartupError(fault) from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object. {COPY_AGAIN}")
    return value


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Where each tensor lies. No weights are read."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        index = read_json(folder / "model.safetensors.index.json", optional=True)
        names = set(index.get("weight_map", {}).values())
        names = names or {path.name for path in folder.iterdir() if is_weights(path.name)}
    tensors: dict[str, Tensor] = {}
    for name in sorted(names):
        tensors |= _tensors_in(folder / Path(name).name)
    return tensors


def _tensors_in(path: Path) -> dict[str, Tensor]:
    try:
        size, entries = path.stat().st_size, SafetensorsLocal(path).tensors
    except OSError as error:
        raise StartupError(unreadable(path, error)) from None
    except ValueError:
        fault = identify(path) or f"{path} has a damaged header. {COPY_AGAIN}"
        raise StartupError(fault) from None
    ranges = [entry.data_range for entry in entries.values()]
    expected = max((each.offset + each.size for each in ranges), default=0)
    if size < expected:
        raise StartupError(f"{path} is cut short: {size:,} of {expected:,} bytes. {COPY_AGAIN}")
    return {
        name: Tensor(path, entry.data_range.offset, entry.dtype, entry.shape)
        for name, entry in entries.items()
    }
