"""Record the layout of a cache that the release filled, and build that layout again."""

import filecmp
import hashlib
import os
import shlex
import shutil
from pathlib import Path

from tests.compat.program import NOWHERE
from tests.support.model_stores import running_hub
from tests.support.real_models import CHAT, chat_model, checkpoint

GGUF, CHECKPOINT = "acme/chat-GGUF", "acme/chat"
REPOSITORIES = {
    GGUF: ["chat-Q8_0.gguf"],
    CHECKPOINT: ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"],
}


def environ(root, hub):
    """Settings under which only the cache in `root` can supply an engine or a model."""
    folders = os.environ["PATH"].split(os.pathsep)
    return {
        "XDG_CACHE_HOME": str(root),
        "HF_HOME": str(root / "huggingface"),
        "HF_HUB_CACHE": str(root / "huggingface/hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_ENDPOINT": hub.url,
        "LLAMA_CACHE": "",
        "LLAMA_GATEWAY_ENGINE": "",
        "PATH": os.pathsep.join(f for f in folders if not Path(f, "llama-server").exists()),
    }


def without_network():
    """A dead proxy, so that an attempt to install an engine fails at once."""
    proxies = {"https_proxy": NOWHERE, "http_proxy": NOWHERE, "no_proxy": "127.0.0.1"}
    return proxies | {name.upper(): value for name, value in proxies.items()}


def record(program, root):
    """Have the program install its engine, download a GGUF file and convert a checkpoint."""
    with running_hub() as hub:
        for repo, names in REPOSITORIES.items():
            hub.publish(repo, {name: _source(name) for name in names})
            done = program.run("plan", repo, env=environ(root, hub))
            assert done.returncode == 0, done.stderr
    layout = {}
    for path in sorted(root.rglob("*")):
        name = str(path.relative_to(root))
        name = name.replace(os.uname().machine, "{machine}")
        name = name.replace(_fingerprint(root), "{fingerprint}")
        if name.startswith("llama-gateway/engines/") and name.count("/") > 2:
            if name.endswith("/bin/llama-server"):  # The other files are conda's own.
                layout[name] = {"engine": True}
        elif path.is_symlink():
            layout[name] = {"link": str(path.readlink())}
        elif path.is_file() and not name.startswith("llama-gateway/probes/"):
            layout[name] = _describe(path)  # A probe's name depends on the machine.
    assert any("{fingerprint}" in name for name in layout), "the conversion has another name"
    return layout


def rebuild(layout, root, engine):
    # The conversion comes last, since its name depends on the checkpoint's files.
    for name, entry in sorted(layout.items(), key=lambda item: "{fingerprint}" in item[0]):
        fingerprint = _fingerprint(root) if "{fingerprint}" in name else None
        path = root / name.format(machine=os.uname().machine, fingerprint=fingerprint)
        path.parent.mkdir(parents=True, exist_ok=True)
        if "link" in entry:
            path.symlink_to(entry["link"])
        elif "copy of" in entry:
            shutil.copyfile(_source(entry["copy of"]), path)
        elif "engine" in entry:
            path.write_text(f'#!/bin/sh\nexec {shlex.quote(engine)} "$@"\n')
            path.chmod(0o755)
        else:
            path.write_text(entry["text"])


def _source(name):
    return chat_model() if name.endswith(".gguf") else checkpoint(CHAT) / name


def _describe(path):
    if path.suffix == ".gguf":  # The conversion differs from the chat model only in its name.
        return {"copy of": REPOSITORIES[GGUF][0]}
    for name in (name for names in REPOSITORIES.values() for name in names):
        if filecmp.cmp(path, _source(name), shallow=False):
            return {"copy of": name}
    return {"text": path.read_text()}


def _fingerprint(root):
    """The release's name for a conversion, which depends on where and when its input was saved.

    A recording cannot hold that, so the rule is repeated here and `record` checks it.
    """
    (snapshot,) = root.glob(f"huggingface/hub/models--{CHECKPOINT.replace('/', '--')}/snapshots/*")
    files = [path.resolve() for path in sorted(snapshot.iterdir())]
    inputs = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(repr([1, *inputs]).encode()).hexdigest()[:16]
