"""Record what llama.cpp's own converter makes of an adapter for each architecture that we accept.

pip install torch transformers peft sentencepiece
python -m tests.data.adapters.record LLAMA_CPP_SOURCE_TREE
"""

import json
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

from tests.support import adapters

SIZES = {
    "hidden_size": adapters.WIDTH,
    "intermediate_size": adapters.INNER,
    "num_attention_heads": adapters.HEADS,
    "num_key_value_heads": adapters.KV_HEADS,
    "head_dim": adapters.HEAD_WIDTH,
    "vocab_size": adapters.VOCABULARY,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
}


def write_base(name, folder):
    """Save a tiny model's configuration, and check our tensors' names and shapes against PEFT's."""
    model_class = getattr(transformers, name)
    vision = {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes = {"text_config": SIZES, "vision_config": vision} if "Conditional" in name else SIZES
    config = model_class.config_class(**sizes, architectures=[name])
    config.save_pretrained(folder)
    lora = LoraConfig(r=adapters.RANK, target_modules=list(adapters.modules_of(name)))
    model = get_peft_model(model_class(config), lora)
    real = get_peft_model_state_dict(model, save_embedding_layers=False)
    shapes = {key: tuple(it.shape) for key, it in real.items() if "base_layer" not in key}
    assert shapes == {key: it.shape for key, it in adapters.random_tensors(name).items()}, name
    return folder


def convert(source_tree, adapter, base, output):
    sys.argv = ["", str(adapter), "--base", str(base), "--outfile", str(output)]
    runpy.run_path(str(source_tree / "convert_lora_to_gguf.py"), run_name="__main__")
    return adapters.digest(output)


if __name__ == "__main__":
    source_tree, digests = Path(sys.argv[1]), {}
    sys.path[:0] = [str(source_tree), str(source_tree / "gguf-py")]
    for name in [*adapters.CLASSES, "pirate"]:
        with TemporaryDirectory() as text:
            folder = Path(text)
            if name in adapters.CLASSES:
                adapter = adapters.write_peft(folder / "peft", adapters.random_tensors(name))
                write_base(name, folder)
            else:
                adapter = adapters.FOLDER / name
                base = LoraConfig.from_pretrained(adapter).base_model_name_or_path
                transformers.AutoConfig.from_pretrained(base).save_pretrained(folder)
            digests[name] = convert(source_tree, adapter, folder, folder / "adapter.gguf")
    (adapters.FOLDER / "reference.json").write_text(json.dumps(digests, indent=2) + "\n")
