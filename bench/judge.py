"""Scores written models through transformers, whichever tool made them. Tests use it too."""

import functools
import importlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils.logging import disable_progress_bar

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("QUARRY_DATA", ROOT.parent / "shared" / "data"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

disable_progress_bar()
torch.compiler.set_stance("force_eager")  # GPTQModel would compile each of its layers.


@dataclass
class Scores:
    kl: float
    perplexity: float
    source_perplexity: float
    top1: float


def smollm2() -> Path:
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))


def wikitext(split: str) -> str:
    """With LF line ends, as in the original release."""
    return (DATA / "wikitext-2-raw" / f"wiki.{split}.raw").read_text(encoding="utf-8")


def needs_gptqmodel(config: dict[str, Any]) -> bool:
    """transformers' route to it knows no experts, mixed schemes or quantized head."""
    own = config.get("quantization_config", {})
    return own.get("quant_method") in ("gptq", "awq") and (
        own.get("lm_head")
        or any(rule.startswith("+:") for rule in own.get("dynamic", ()))
        or "num_experts_per_tok" in config.get("text_config", config)
    )


def multiply_widely(layer: Any, x: torch.Tensor) -> torch.Tensor:
    """GPTQModel's AWQ layers always multiply in fp16, which sends some tokens to other experts."""
    layer.scales = layer.scales.half()
    scales = layer.scales.float().repeat_interleave(layer.group_size, 0)
    levels = (layer._dequantize_weight_for_inference(x, dtype=torch.float16) / scales).round()
    y = x @ (levels * scales)
    return y if layer.bias is None else y + layer.bias


def load(folder: Path) -> Any:
    """Loads as a user would, then widens to fp32, so that scores show quantization alone."""
    if files := list(folder.glob("*.gguf")):
        return AutoModelForCausalLM.from_pretrained(
            folder, gguf_file=files[0].name, dtype=torch.float32
        )
    config = json.loads((folder / "config.json").read_text())
    if needs_gptqmodel(config):
        gptqmodel = importlib.import_module("gptqmodel")  # Takes seconds.
        # In bf16 it would round the scales.
        loaded = gptqmodel.GPTQModel.load(
            str(folder), device="cpu", backend="torch", dtype=torch.float16
        )
        for layer in loaded.model.modules():
            if type(layer).__name__ == "AwqTorchLinear":
                layer.forward = functools.partial(multiply_widely, layer)
        return torch.nn.Module.float(loaded.model)
    loader = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    method = config.get("quantization_config", {}).get("quant_method")
    dtype = torch.float32 if method in (None, "compressed-tensors") else "auto"
    model, report = loader.from_pretrained(
        folder, dtype=dtype, device_map="cpu", output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"{folder} leaves {sorted(report['missing_keys'])} unloaded")
    if method == "compressed-tensors":
        model.hf_quantizer.compressor.decompress_model(model)  # As its first call would, to bf16.
    return torch.nn.Module.float(model)  # transformers' own method refuses quantized models.


def predict(model: Any, windows: Sequence[Sequence[int]]) -> Iterator[torch.Tensor]:
    """Each window's log-probabilities, of a model or its folder."""
    if isinstance(model, Path):
        model = load(model)
    for window in windows:
        with torch.inference_mode():
            logs = model(torch.tensor([window])).logits[0].log_softmax(-1)
        yield logs


def compare(
    predictions: Sequence[Iterator[torch.Tensor]], windows: Sequence[Sequence[int]]
) -> list[Scores]:
    """The first are the source's."""
    sums = torch.zeros(len(predictions), 3, dtype=torch.float64)
    for window in windows:
        for index, logs in enumerate(map(next, predictions)):
            if index == 0:
                source_logs, weights, best = logs, logs.exp(), logs.argmax(-1)
            kl = torch.linalg.vecdot(weights, source_logs - logs).mean()
            surprise = -logs[:-1].gather(1, torch.tensor(window)[1:, None]).mean()
            top1 = (logs.argmax(-1) == best).float().mean()
            sums[index] += torch.stack([kl, surprise, top1])
    means = (sums / len(windows)).tolist()
    return [Scores(kl, math.exp(nll), math.exp(means[0][1]), top1) for kl, nll, top1 in means[1:]]


def score(source: Path, folders: Sequence[Path], windows: Sequence[Sequence[int]]) -> list[Scores]:
    return compare([predict(folder, windows) for folder in (source, *folders)], windows)
