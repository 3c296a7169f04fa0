"""Convert safetensors checkpoints and PEFT adapters to GGUF without torch.

The submodules load NumPy, so they are imported only when the cache cannot answer.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path, PurePath

from llama_supervisor import leases
from llama_supervisor.cache import cache_dir, ensure
from llama_supervisor.models.listing import CONFIG_FILES, PEFT_CONFIG, PEFT_WEIGHTS, is_weights
from llama_supervisor.models.types import Model

_FORMAT = 1  # raise this when the output changes, so that cached results are made again


def convert_checkpoint(
    folder: Path, name: str, fetch_weights: Callable[[], Path] | None = None
) -> Path:
    """Return the checkpoint's Q8_0 GGUF file, converting it unless the cache has it.

    For a remote checkpoint, `folder` holds only the configuration files. `fetch_weights` is called
    once they prove convertible, and returns the folder of the whole checkpoint.
    """
    if fetch_weights:
        from llama_supervisor.models.convert.llama import check_checkpoint

        check_checkpoint(folder, name)
        folder = fetch_weights()

    def make(target: Path) -> None:
        from llama_supervisor.models.convert.llama import write_checkpoint

        write_checkpoint(target, folder, name)

    home = conversion_folder(folder)
    leases.hold(home)
    return ensure(home / f"{PurePath(name).name}-Q8_0.gguf", make)


def conversion_folder(checkpoint: Path) -> Path:
    return cache_dir() / "converted" / _fingerprint(checkpoint)


def convert_adapter(folder: Path, name: str, base: Model) -> Path:
    """Return the GGUF file of a PEFT folder, converting it unless the cache has it."""

    def make(target: Path) -> None:
        from llama_supervisor.models.convert.peft import write_adapter

        write_adapter(target, folder, base)

    sizes = ("embedding_length", "attention.head_count", "attention.key_length")
    layout = base.architecture, *map(base.number, sizes)  # This is all that it takes of the base.
    fingerprint = _fingerprint(folder, layout, lambda name: name in (PEFT_CONFIG, PEFT_WEIGHTS))
    home = cache_dir() / "converted" / fingerprint
    leases.hold(home)
    return ensure(home / f"{name}-LoRA-F32.gguf", make)


def _in_checkpoint(name: str) -> bool:
    return name in CONFIG_FILES or is_weights(name)


def _fingerprint(
    folder: Path, more: tuple[object, ...] = (), is_input: Callable[[str], bool] = _in_checkpoint
) -> str:
    """Hash the inputs' paths, sizes and times, because their contents take too long to read."""
    facts: list[object] = [_FORMAT, *more]
    for path in sorted(folder.iterdir()):
        if is_input(path.name) and path.exists():
            status = path.stat()
            facts.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
