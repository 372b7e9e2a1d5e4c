"""Reads an MLC folder with TVM's own reader, and decodes it into transformers. Tests use it too."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm

from bench import judge

FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "c_attn": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}


def read_cache(folder: Path) -> dict[str, Any]:
    """Through the C++ reader that MLC's engine calls."""

    def call(name: str, *arguments: Any) -> Any:
        return tvm.get_global_func(f"vm.builtin.tensor_cache.{name}")(*arguments)

    call("clear")
    call("load", str(folder), tvm.cpu().dlpack_device_type(), 0)
    shards = json.loads((folder / "tensor-cache.json").read_text())["records"]
    names = [record["name"] for shard in shards for record in shard["records"]]
    return {name: call("get", name).numpy() for name in names}


def unpack(words: Any, bits: int) -> Any:
    """With the slots past a row's end."""
    shifts = bits * np.arange(32 // bits, dtype=np.uint32)
    return (words[..., None] >> shifts & (1 << bits) - 1).astype(np.uint8).reshape(len(words), -1)


def decode(folder: Path) -> dict[str, Any]:
    """By MLC's names. Quantized rows keep their padding."""
    bits = int(json.loads((folder / "mlc-chat-config.json").read_text())["quantization"][1])
    cache = read_cache(folder)
    for name in [name for name in cache if name.endswith(".q_weight")]:
        scales = cache.pop(name.replace("q_weight", "q_scale")).astype(np.float32)
        levels = unpack(cache.pop(name), bits).astype(np.float32) - ((1 << bits - 1) - 1)
        weights = levels.reshape(*scales.shape, -1) * scales[..., None]
        cache[name.replace("q_weight", "weight")] = weights.reshape(len(scales), -1)
    return cache


def load(folder: Path, source: Path) -> Any:
    """The source's model with every weight of its decoder and head replaced."""
    model = judge.load(source).requires_grad_(False)
    is_hybrid = json.loads((folder / "mlc-chat-config.json").read_text())["model_type"] == "qwen3_5"
    left = dict(model.get_decoder().named_parameters(prefix="model"))
    if model.lm_head.weight is not left["model.embed_tokens.weight"]:
        left["lm_head.weight"] = model.lm_head.weight
    for name, stored in decode(folder).items():
        values = torch.from_numpy(stored).float()
        if is_hybrid and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            values = values - 1
        layer = name.split(".")[-2]
        for part in FUSED.get(layer, [layer]):
            own = name.replace(f".{layer}.", f".{part}.").replace("conv1d_weight", "conv1d.weight")
            target = left.pop(own, None) if own != "lm_head.weight" else model.lm_head.weight
            if target is None:
                raise ValueError(f"{folder} has {name}, which the model has no place for")
            target.copy_(values[: len(target)][..., : target.shape[-1]])
            values = values[len(target) :]
            left.pop(own, None)
    if left:
        raise ValueError(f"{folder} lacks {sorted(left)}")
    return model
