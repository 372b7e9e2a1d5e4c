"""Checkpoints of published shapes, with random weights or with none."""

import json
import math
import struct
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

COMMON = {
    "vocab_size": 248320,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "eos_token_id": 1,
    "dtype": "bfloat16",
}
SHAPES: dict[str, dict[str, Any]] = {
    "27b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_experts": 256,
    },
    "0.8b": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "llama-1b": {
        "model_type": "llama",
        "vocab_size": 49152,
        "num_hidden_layers": 20,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 64,
    },
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    },
}
POOL = 1 << 24


def write_config(folder: Path, shape: str, wrapped: bool = False, **changes: Any) -> Any:
    """Returns the model, without weights. A wrapped one has a tiny vision tower beside its
    decoder."""
    config = AutoConfig.for_model(**COMMON | SHAPES[shape] | changes)
    if wrapped:
        tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        config = AutoConfig.for_model(
            config.model_type.removesuffix("_text"),
            text_config=config.to_dict(),
            vision_config=tower,
            tie_word_embeddings=config.tie_word_embeddings,
        )
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if wrapped else AutoModelForCausalLM).from_config(
            config
        )
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    return model


def write_shape(
    folder: Path, shape: str, hollow: bool = False, wrapped: bool = False, **changes: Any
) -> Path:
    """In little memory. The weights of a hollow checkpoint are a hole in its file."""
    model = write_config(folder, shape, wrapped, **changes)
    header, end = {}, 0
    for name, tensor in model.named_parameters():
        offsets = [end, end := end + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header | {"__metadata__": {"format": "pt"}}).encode()
    text += b" " * (-len(text) % 8)

    torch.manual_seed(0)
    pool = (0.02 * torch.randn(2 * POOL)).bfloat16().view(torch.int16).numpy()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
        for name, tensor in {} if hollow else model.named_parameters():
            if name.endswith("linear_attn.norm.weight"):
                file.write(torch.ones(tensor.numel()).bfloat16().view(torch.int16).numpy())
                continue
            # Drawing every weight anew would take longer than the benchmark.
            for left in range(math.prod(tensor.shape), 0, -POOL):
                first = int(torch.randint(POOL, ()))
                file.write(pool[first : first + min(left, POOL)])
    return folder


def write_lifelike(folder: Path, shape: str, device: str, **changes: Any) -> Path:
    """With independent weights under which a block adds about as much as it is given, so that its
    quantization error means something. The same device draws the same weights every time."""
    model = write_config(folder, shape, tie_word_embeddings=True, **changes)
    # Qwen3.5 adds one to the weights of its norms, all but the delta net's.
    offset = 1.0 if model.config.model_type.startswith("qwen3_5") else 0.0
    sharpness = 1.6  # Of queries and keys. At 1, attention averages its values away.
    torch.manual_seed(0)
    weights = {}
    for name, tensor in model.named_parameters():
        weight = torch.randn(tensor.shape, device=device)
        if "embed_tokens" in name:
            weight = correlate(weight)
        elif name.endswith("A_log"):
            weight = weight.uniform_(1, 16).log()
        elif name.endswith("dt_bias"):
            weight = weight.uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
        elif name.endswith("norm.weight"):
            mean = sharpness if "self_attn" in name else 1.0
            weight = 0.1 * weight + mean - (0.0 if "linear_attn" in name else offset)
        else:
            gain = sharpness if "q_proj" in name or "k_proj" in name else 1.0
            weight *= gain / math.sqrt(tensor.shape[-1])
        weights[name] = weight.bfloat16().cpu()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def correlate(noise: torch.Tensor) -> torch.Tensor:
    """Rows like activations: variances of 1/k along random axes, and a few outlier channels."""
    width, device = noise.shape[1], noise.device
    rotation = torch.linalg.qr(torch.randn(width, width, device=device)).Q
    rows = (noise * torch.arange(1, width + 1, device=device).rsqrt()) @ rotation
    rows[:, torch.randperm(width)[: max(1, width // 1024)]] *= 15
    return rows / rows.square().mean().sqrt()


def write_ids(path: Path, samples: int, tokens: int, vocabulary: int) -> Path:
    torch.manual_seed(0)
    rows = torch.randint(vocabulary, (samples, tokens)).tolist()
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path
