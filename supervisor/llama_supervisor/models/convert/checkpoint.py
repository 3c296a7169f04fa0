"""Read the files of a Transformers checkpoint."""

import json
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from llama_supervisor.errors import StartupError
from llama_supervisor.models.diagnose import COPY_AGAIN, identify, unreadable
from llama_supervisor.models.listing import is_weights

FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Unsupported(Exception):
    """The checkpoint is valid, but the converter may get it wrong. The message says why."""


def load_tensor(tensor: LocalTensor) -> NDArray[np.float32]:
    path, offset, count = tensor.data_range.filename, tensor.data_range.offset, prod(tensor.shape)
    stored = np.fromfile(path, FLOAT_TYPES[tensor.dtype], count, offset=offset)
    if tensor.dtype == "BF16":  # a bfloat16 is the upper half of a float32
        stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False).reshape(tensor.shape)


def read_text(path: Path) -> str:
    """Read a file that an editor may have saved with a byte-order mark or CRLF."""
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


def read_tensors(folder: Path) -> dict[str, LocalTensor]:
    """Return each tensor's type, shape and position, without reading any weights."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        index = read_json(folder / "model.safetensors.index.json", optional=True)
        names = set(index.get("weight_map", {}).values())
        names = names or {path.name for path in folder.iterdir() if is_weights(path.name)}
    tensors: dict[str, LocalTensor] = {}
    for name in sorted(names):
        tensors |= tensors_in(folder / Path(name).name)
    return tensors


def tensors_in(path: Path) -> dict[str, LocalTensor]:
    damaged = f"{path} has a damaged header. {COPY_AGAIN}"
    try:
        size, entries = path.stat().st_size, SafetensorsLocal(path).tensors
    except OSError as error:
        raise StartupError(unreadable(path, error)) from None
    except (ValueError, LookupError, TypeError, AttributeError):  # The library checks no types.
        raise StartupError(identify(path) or damaged) from None
    if not all(map(_is_consistent, entries.values())):
        raise StartupError(damaged)
    ranges = [entry.data_range for entry in entries.values()]
    expected = max((each.offset + each.size for each in ranges), default=0)
    if size < expected:
        raise StartupError(f"{path} is cut short: {size:,} of {expected:,} bytes. {COPY_AGAIN}")
    return entries


def _is_consistent(tensor: LocalTensor) -> bool:
    size = tensor.data_range.size
    numbers = (*tensor.shape, tensor.data_range.offset, size)
    if not (isinstance(tensor.dtype, str) and all(type(n) is int and n >= 0 for n in numbers)):
        return False
    stored = FLOAT_TYPES.get(tensor.dtype)  # Other types are refused before they are read.
    return stored is None or size == prod(tensor.shape) * np.dtype(stored).itemsize
