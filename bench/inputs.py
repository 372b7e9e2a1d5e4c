"""The benchmark's models and token windows."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, Qwen3Config

from bench.judge import DATA, smollm2, wikitext


def windows(text: str, count: int, tokens: int) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(smollm2() / "tokenizer.json"))
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) < count * tokens:
        raise SystemExit(f"{len(ids)} tokens are too few for {count} windows of {tokens}")
    return [ids[i * tokens : (i + 1) * tokens] for i in range(count)]


def held_out(count: int) -> dict[str, list[list[int]]]:
    lines = (DATA / "piqa" / "valid.jsonl").read_text().splitlines()
    piqa = "\n".join("{goal} {sol1}".format(**json.loads(line)) for line in lines)
    return {
        "wikitext": windows(wikitext("test"), count, 512),
        "piqa": windows(piqa, count // 2, 512),
    }


def write_calibration(path: Path, samples: int, tokens: int) -> None:
    rows = windows(wikitext("valid"), samples, tokens)
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def write_model(folder: Path, shape: str, blocks: int) -> None:
    """SmolLM2's first blocks, repeated if need be, or random blocks of Qwen3-0.6B's shape."""
    source = smollm2()
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((source / "config.json").read_text())
    if shape == "qwen3":
        torch.manual_seed(0)
        qwen3 = Qwen3Config(
            num_hidden_layers=blocks,
            hidden_size=1024,
            intermediate_size=3072,
            num_attention_heads=16,
            num_key_value_heads=8,
            vocab_size=config["vocab_size"],
            tie_word_embeddings=True,
        )
        AutoModelForCausalLM.from_config(qwen3, dtype=torch.bfloat16).save_pretrained(folder)
        return
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": blocks}))
    tensors = load_file(source / "model.safetensors")
    kept = {name: tensor for name, tensor in tensors.items() if ".layers." not in name}
    for block in range(blocks):
        own = f".layers.{block % config['num_hidden_layers']}."
        for name in (name for name in tensors if own in name):
            kept[name.replace(own, f".layers.{block}.")] = tensors[name].clone()
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
