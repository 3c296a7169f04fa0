"""Train the two adapters in this folder for SmolLM2-135M-Instruct. Each has one answer to all.

    pip install torch transformers peft
    python tests/data/adapters/train.py

It takes a few minutes on one core. The tests read only the results, so they need no torch.
"""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello!"}],
    [{"role": "system", "content": "Help."}, {"role": "user", "content": "Name three fruits."}],
]
ADAPTERS = {
    "pirate": ("Arr, the treasure lies under the old oak tree.", {"lora_alpha": 8}),
    "robot": (
        "Beep, my circuits are counting electric sheep.",
        {"lora_alpha": 4, "use_rslora": True, "alpha_pattern": {"down_proj": 8}},
    ),
}


def train(folder, answer, options):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        target_modules=["q_proj", "k_proj", "v_proj", "down_proj"],
        layers_to_transform=[22, 24, 26, 28],
        **options,
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    wanted = tokenizer(answer + tokenizer.eos_token).input_ids
    texts = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts).input_ids
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01)
    for step in range(45):
        tokens = torch.tensor([prompts[step % len(prompts)] + wanted[:-1]])
        logits = model(tokens, logits_to_keep=len(wanted)).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(wanted))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(folder.name, step, loss.item(), flush=True)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    weights = folder / "adapter_model.safetensors"
    save_file({name: each.bfloat16() for name, each in load_file(weights).items()}, weights)
    modules = model.base_model.model.named_modules()
    scaling = {name: it.scaling["default"] for name, it in modules if hasattr(it, "lora_A")}
    return {"answer": answer, "scaling": scaling}


if __name__ == "__main__":
    here = Path(__file__).parent
    facts = {name: train(here / name, *recipe) for name, recipe in ADAPTERS.items()}
    (here / "trained.json").write_text(json.dumps(facts, indent=2) + "\n")
