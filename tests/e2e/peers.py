"""Has other tools write quantized models, as their users would."""

import json
import os
import sys

import numpy as np
import torch
from safetensors.torch import load_file
from scores import held_out

from bench import judge


def auto_round(source, out, format, **settings):
    from auto_round import AutoRound

    rows = [{"input_ids": torch.tensor([ids]), "attention_mask": None} for ids in held_out(2, 64)]
    sizes = {
        "nsamples": 2,
        "seqlen": 64,
        "batch_size": 2,
        "iters": 1,
        "enable_torch_compile": False,
    }
    tool = AutoRound(str(source), dataset=rows, device_map="cpu", **sizes, **settings)
    tool.quantize_and_save(str(out), format=format)
    return next(out.rglob("config.json")).parent


def benchmark_peer(*words):
    from bench import peer_autoround

    sys.argv[1:] = map(str, words)
    peer_autoround.main()


def gptqmodel(source, out, **settings):
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # Its default on two cores is too few for itself.
    os.chdir(out.parent)  # It leaves its logs there.
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    rows = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in held_out(8, 64)]
    model.quantize(rows, backend="torch")
    model.save(str(out))
    return out


def compressed_tensors(source, out, weights, targets=("Linear",), **scheme):
    """Plain rounding by the library that llm-compressor saves with."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = judge.load(source).requires_grad_(False)
    group = q.QuantizationScheme(targets=targets, weights=weights, **scheme)
    args = group.weights
    config = q.QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    for layer in model.modules():
        if not hasattr(layer, "weight_scale"):
            continue
        rows, columns = layer.weight.shape
        height, width = args.block_structure or (1, args.group_size or columns)
        if args.strategy == "tensor":
            height = rows
        padded = torch.nn.functional.pad(layer.weight, (0, -columns % width, 0, -rows % height))
        tiles = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
        divisor = getattr(layer, "weight_global_scale", None)
        if divisor is not None:
            divisor.copy_(generate_gparam(low.min(), high.max()))
        scale, zero = calculate_qparams(low, high, args, divisor)
        layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
        layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    return out


def mlc(source, out, kind):
    """A Llama in 4 bits, rounded by MLC's rule and stored by TVM's writer, as MLC calls it."""
    from tvm.contrib import tvmjs

    dtype = np.float16 if "f16" in kind else np.float32
    left = {k: v.float().numpy() for k, v in load_file(source / "model.safetensors").items()}
    for fused, parts in (("qkv", "qkv"), ("gate_up", ("gate", "up"))):
        for name in [name for name in left if f".{parts[0]}_proj" in name]:
            own = [left.pop(name.replace(f".{parts[0]}_", f".{part}_")) for part in parts]
            left[name.replace(f".{parts[0]}_", f".{fused}_")] = np.concatenate(own)
    stored = {}
    for name, values in left.items():
        if values.ndim == 1:
            stored[name] = values.astype(dtype)
            continue
        groups = values.reshape(len(values), -1, 32)
        scales = (np.abs(groups).max(-1) / 7).astype(dtype)
        codes = np.clip(np.round(groups / scales[..., None] + 7), 0, 14).astype(np.uint32)
        words = codes.reshape(len(values), -1, 8) << 4 * np.arange(8, dtype=np.uint32)
        stored[name.replace(".weight", ".q_weight")] = words.sum(-1, dtype=np.uint32)
        stored[name.replace(".weight", ".q_scale")] = scales
    tvmjs.dump_tensor_cache(stored, str(out), encode_format="f32-to-bf16", show_progress=False)
    config = {"model_type": "llama", "quantization": kind}
    (out / "mlc-chat-config.json").write_text(json.dumps(config))
    return out
