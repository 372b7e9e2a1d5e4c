"""Quantizes a model with llm-compressor's GPTQ on given token ids, as one whole process."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig


def quantize(args: argparse.Namespace) -> None:
    rows = [json.loads(line)["input_ids"] for line in args.calibration.read_text().splitlines()]
    # Emulated bf16 would be many times slower.
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    weights = {"num_bits": args.bits, "strategy": "group", "group_size": 64, "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": rows}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=len(rows[0]),
        num_calibration_samples=len(rows),
    )
    model.save_pretrained(args.out, save_compressed=True)


def unpack(args: argparse.Namespace) -> None:
    """To plain fp32 weights, which the judges' environment loads without this one's packages."""
    config = CompressedTensorsConfig(run_compressed=False)
    model = AutoModelForCausalLM.from_pretrained(
        args.out, dtype=torch.float32, quantization_config=config
    )
    model(torch.zeros(1, 1, dtype=torch.long))
    unpacked = model.state_dict()
    tensors = {name: unpacked[name] for name in load_file(args.model / "model.safetensors")}
    args.unpack_to.mkdir(parents=True)
    save_file(tensors, args.unpack_to / "model.safetensors", {"format": "pt"})
    source = json.loads((args.model / "config.json").read_text())
    (args.unpack_to / "config.json").write_text(json.dumps(source | {"dtype": "float32"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("calibration", type=Path, help="JSONL rows of input_ids")
    parser.add_argument("out", type=Path)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--unpack-to", type=Path, help="only unpack an earlier run's output")
    args = parser.parse_args()
    (unpack if args.unpack_to else quantize)(args)


if __name__ == "__main__":
    main()
