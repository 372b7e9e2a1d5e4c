"""Measures ONNX export beside onnxruntime-genai's builder: its time on a Qwen3.5 of 1B random
weights, and the quality and speed of what it makes of SmolLM2."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import onnx
import onnxruntime_genai as genai
import torch
from safetensors import safe_open

from bench import inputs, judge
from bench.measure import Cost, measure, measure_quarry
from bench.onnx_judge import Session, generator
from bench.shapes import write_shape

# Quarry's settings, and the builder's precision and algorithm for each of its runs.
CASES: dict[str, tuple[dict[str, Any], str, list[str]]] = {
    "rtn": ({"method": "rtn"}, "int4", ["default", "rtn"]),
    "kquant": ({"method": "kquant", "scheme": "W8A16", "symmetric": False}, "int8", ["k_quant"]),
}


def run_builder(model: Path, out: Path, precision: str, algorithm: str) -> Cost:
    command: list[str | Path] = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    command += ["-i", model, "-o", out, "-c", out.with_suffix(".cache"), "-p", precision]
    command += ["-e", "cpu", "--extra_options", "hf_token=false", f"algo_config={algorithm}"]
    os.sync()
    return measure(command, out.with_suffix(".log"))


def run_quarry(model: Path, out: Path, quantize: dict[str, Any], **keys: Any) -> Cost:
    recipe = {"model": model, "quantize": quantize | {"group_size": 32}, "outputs": ["onnx"]}
    os.sync()
    return measure_quarry(recipe | {"eval": False} | keys, out, [])


def size(folder: Path) -> str:
    return f"{sum(file.stat().st_size for file in folder.glob('*.onnx*')) / 1e6:.1f} MB"


def dequantize(node: onnx.NodeProto, tensors: dict[str, Any], folder: Path) -> torch.Tensor:
    own = {attribute.name: attribute.i for attribute in node.attribute}

    def rows(name: str) -> torch.Tensor:
        values = onnx.numpy_helper.to_array(tensors[name], str(folder))
        return torch.tensor(values).view(own["N"], -1)

    def fields(name: str) -> torch.Tensor:
        packed = rows(name)
        return packed if own["bits"] == 8 else torch.stack([packed & 15, packed >> 4], 2).flatten(1)

    codes, scales, *zeros = filter(None, node.input[1:])
    zero = fields(zeros[0])[:, : rows(scales).shape[1], None] if zeros else 1 << (own["bits"] - 1)
    levels = fields(codes).view(own["N"], -1, own["block_size"]).float() - zero
    return (levels * rows(scales)[..., None]).flatten(1)


def weight_error(folder: Path, model: Path) -> float:
    """Relative RMS, over every down projection."""
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    error = total = 0.0
    with safe_open(model / "model.safetensors", "pt") as source:
        for node in graph.node:
            if node.op_type == "MatMulNBits" and "/down_proj/" in node.name:
                block = node.name.split("/")[2]
                exact = source.get_tensor(f"model.language_model.{block}.mlp.down_proj.weight")
                error += float((dequantize(node, tensors, folder) - exact).square().sum())
                total += float(exact.float().square().sum())
    return float((error / total) ** 0.5)


def compare_times(names: list[str], work: Path) -> None:
    shape: dict[str, Any] = {"num_hidden_layers": 36, "tie_word_embeddings": True}
    model = write_shape(work / "model", "0.8b", wrapped=True, **shape)
    for file in judge.smollm2().glob("tokenizer*"):
        shutil.copy(file, model)
    print(f"a source of {(model / 'model.safetensors').stat().st_size / 2e9:.2f}B weights")
    for name in names:
        quantize, precision, algorithms = CASES[name]
        ours = run_quarry(model, work / name, quantize)
        results = {f"Quarry, {name}": (ours, work / name / "onnx")}
        for algorithm in algorithms:
            out = work / f"builder-{algorithm}"
            results[f"builder, {algorithm}"] = run_builder(model, out, precision, algorithm), out
        for tool, (cost, folder) in results.items():
            print(
                f"{precision} {tool:18} {cost.seconds:6.1f} s ({cost.seconds / ours.seconds:5.2f}x)"
                f" {cost.peak_bytes / 1e6:6.0f} MB ({cost.peak_bytes / ours.peak_bytes:4.1f}x)"
                f"  wrote {size(folder)}, weight error {weight_error(folder, model):.6f}",
                flush=True,
            )
            shutil.rmtree(folder)


def print_divergences(source: Path, folders: dict[str, Path], count: int) -> None:
    model = judge.load(source)
    sessions = {tool: Session(folder / "model.onnx") for tool, folder in folders.items()}
    for text, windows in inputs.held_out(count).items():
        sums = dict.fromkeys(sessions, 0.0)
        for ids in torch.tensor(windows).split(1):
            with torch.inference_mode():
                logs = model(ids).logits[0].log_softmax(-1)
            for tool, session in sessions.items():
                session.reset()
                gaps = logs - session(ids)[0].log_softmax(-1)
                sums[tool] += float(torch.linalg.vecdot(logs.exp(), gaps).mean())
        for tool, total in sums.items():
            share = total / sums["builder"]
            print(f"{tool:8} KL on {text:8} {total / len(windows):.4f} ({share:.2f}x)", flush=True)


def print_speeds(folders: dict[str, Path]) -> None:
    models = {tool: genai.Model(str(folder)) for tool, folder in folders.items()}
    (prompt,) = inputs.windows(judge.wikitext("test")[:2000], 1, 64)
    speeds: dict[str, list[float]] = {tool: [] for tool in models}
    for _ in range(7):
        for tool, model in models.items():
            made = generator(model, prompt, min_length=256, max_length=256)
            start = time.monotonic()
            for _ in range(128):
                made.generate_next_token()
            speeds[tool].append(128 / (time.monotonic() - start))
    for tool, own in speeds.items():
        spread = f"{min(own):.1f} to {max(own):.1f}"
        print(f"{tool:8} {size(folders[tool])}, {statistics.median(own):.1f} tokens/s ({spread})")


def compare_quality(args: argparse.Namespace, work: Path) -> None:
    source = judge.smollm2()
    inputs.write_calibration(work / "ids.jsonl", args.samples, 512)
    calibration = {"data": work / "ids.jsonl", "samples": args.samples, "tokens": 512}
    folders = {"builder": work / "builder"}
    print("builder", run_builder(source, work / "builder", "int4", "default"))
    for method in args.methods:
        print(
            method, run_quarry(source, work / method, {"method": method}, calibration=calibration)
        )
        folders[method] = work / method / "onnx"
    print_divergences(source, folders, args.windows)
    print_speeds(folders)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench export", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*CASES, "quality"], help="default: all")
    parser.add_argument("--methods", nargs="+", default=["auto", "kquant"], help="for quality")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--windows", type=int, default=16, help="and half as many of PIQA")
    args = parser.parse_args()
    cases = args.cases or [*CASES, "quality"]
    if timed := [name for name in cases if name in CASES]:
        with tempfile.TemporaryDirectory() as work:
            compare_times(timed, Path(work))
    if "quality" in cases:
        with tempfile.TemporaryDirectory() as work:
            compare_quality(args, Path(work))


if __name__ == "__main__":
    main()
