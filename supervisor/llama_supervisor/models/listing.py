"""Choose, from the names in a remote store, only the files that are needed."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from llama_supervisor.errors import StartupError
from llama_supervisor.models.diagnose import listed
from llama_supervisor.models.files import first_shard, shard_names
from llama_supervisor.models.types import Kind

# The small files of a safetensors checkpoint, which decide whether it can be converted.
CONFIG_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
)
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # the order in which llama-server's --hf-repo tries them
_COMPANIONS = ("imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")
_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q|bf|f|mxfp|nvfp|fp)(\d+)\w*(?=[./-])", re.IGNORECASE)


def ggufs_by_name(names: Collection[str], kind: Kind) -> list[str]:
    """Return the first shards of the models or projectors, judging by file name alone."""
    found = set()
    for name in names:
        base = PurePosixPath(name).name.lower()
        wanted = ("mmproj" in base) == (kind is Kind.PROJECTOR)
        usable = not base.startswith(".") and not any(word in base for word in _COMPANIONS)
        if named_gguf(base) and wanted and usable:
            found.add(first_shard(name))
    return sorted(found)


def pick_quant(ggufs: list[str], quant: str, repo: str) -> str:
    for wanted in [quant] if quant else _DEFAULT_QUANTS:
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}[./-]", re.IGNORECASE)
        for name in ggufs:
            if pattern.search(name):
                return name
    if not quant:
        return ggufs[0]
    choices = sorted({tag[0].upper() if (tag := _quant_of(name)) else name for name in ggufs})
    raise StartupError(
        f"{repo} has no {quant} quantization. Choose one of {listed(choices, most=40)}."
    )


def projector_for(model: str, names: Collection[str]) -> str | None:
    """Choose as llama-server does: in the model's folder or above, with the closest bit width."""
    folders = PurePosixPath(model).parents
    near = [n for n in ggufs_by_name(names, Kind.PROJECTOR) if PurePosixPath(n).parent in folders]
    return min(
        near, key=lambda name: (-name.count("/"), abs(_bits(name) - _bits(model))), default=None
    )


def all_shards(name: str, names: Collection[str], store: str) -> list[str]:
    shards = shard_names(name)
    if missing := [shard for shard in shards if shard not in names]:
        raise StartupError(
            f"{store} lacks {listed(missing)}, of a model in {len(shards)} shards. "
            "Upload them, or choose another model."
        )
    return shards


def named_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def is_weights(name: str) -> bool:
    return name.startswith("model") and name.endswith(".safetensors") and "/" not in name


def is_checkpoint(names: Collection[str]) -> bool:
    """Whether a folder with these file names is a safetensors checkpoint."""
    return "config.json" in names and any(map(is_weights, names))


def checkpoint_files(names: Collection[str]) -> tuple[list[str], list[str]]:
    """Return a checkpoint's configuration files and its weight files."""
    return [name for name in CONFIG_FILES if name in names], sorted(filter(is_weights, names))


def _quant_of(name: str) -> re.Match[str] | None:
    return next(reversed(list(_QUANT.finditer(name))), None)


def _bits(name: str) -> int:
    return int(tag[1]) if (tag := _quant_of(name)) else 0
