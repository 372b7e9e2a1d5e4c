"""Measures GGUF and MLC export: its time on 1B random weights, beside llama.cpp and a plain copy,
and the quality of what it makes of SmolLM2."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bench import inputs, judge, mlc_judge
from bench.measure import Cost, measure, measure_quarry
from bench.shapes import write_shape

# The converter knows a tokenizer by a hash of its output, which a borrowed one does not give.
CONVERT = """import os, runpy, sys
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "smollm"
runpy.run_path(sys.argv[0], run_name="__main__")"""
THREADS = str(len(os.sched_getaffinity(0)))
SHAPES: dict[str, dict[str, Any]] = {
    "0.8b": {"wrapped": True, "num_hidden_layers": 36, "tie_word_embeddings": True},
    "llama-1b": {},
}


def run_quarry(model: Path, kind: str, out: Path, method: str = "rtn", **keys: Any) -> Cost:
    output = {"format": "mlc" if kind.islower() else "gguf", "type": kind, "name": "model"}
    recipe = {"model": model, "quantize": {"method": method}, "outputs": [output], "eval": False}
    return measure_quarry(recipe | keys, out, [])


def run_peer(command: Sequence[str | Path], out: Path) -> Cost:
    """In `out`, which `{}` in a word stands for."""
    out.mkdir()
    return measure([str(word).replace("{}", str(out)) for word in command], out / "log")


def quantize(ready: Path, kind: str, *options: str | Path) -> list[str | Path]:
    return ["llama-quantize", *options, ready, "{}/model.gguf", kind, THREADS]


def time_in_turns(
    tools: dict[str, Callable[[Path], Cost]], rounds: int, work: Path
) -> dict[str, float]:
    """The median seconds of each."""
    costs: dict[str, list[Cost]] = {name: [] for name in tools}
    for _ in range(rounds):
        for name, run in tools.items():
            os.sync()
            costs[name].append(run(work / "out"))
            shutil.rmtree(work / "out")
    medians = {}
    for name, own in costs.items():
        times = [cost.seconds for cost in own]
        medians[name] = statistics.median(times)
        peak = max(cost.peak_bytes for cost in own) / 1e6
        print(
            f"  {name:24} {medians[name]:5.1f} s ({min(times):.1f} to {max(times):.1f})"
            f" {peak:5.0f} MB"
        )
    return medians


def compare_times(shape: str, args: argparse.Namespace, work: Path) -> None:
    model = write_shape(work / "model", shape, **SHAPES[shape])
    for file in judge.smollm2().glob("tokenizer*"):
        shutil.copy(file, model)
    print(f"{shape}: {(model / 'model.safetensors').stat().st_size / 2e9:.2f}B weights", flush=True)
    run_quarry(model, "BF16", work / "ready")
    ready = work / "ready/model/model-BF16.gguf"

    copy: list[str | Path] = ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync', model, "{}"]
    tools: dict[str, Callable[[Path], Cost]] = {"cp and sync": partial(run_peer, copy)}
    if args.converter:
        convert = [
            sys.executable,
            "-c",
            CONVERT,
            args.converter,
            model,
            "--outtype=bf16",
            "--outfile={}/model.gguf",
        ]
        tools["converter"] = partial(run_peer, convert)
    for kind in args.types:
        tools[f"Quarry {kind}"] = partial(run_quarry, model, kind)
        if not kind.islower():
            tools[f"llama-quantize {kind}"] = partial(run_peer, quantize(ready, kind))
    seconds = time_in_turns(tools, args.rounds, work)
    for kind in args.types:
        ours = seconds[f"Quarry {kind}"]
        if kind.islower():
            print(f"  {kind}: {ours / seconds['cp and sync']:.2f} times the time of a copy")
            continue
        alone = seconds[f"llama-quantize {kind}"]
        print(f"  {kind}: {alone / ours:.2f}x the speed of llama-quantize alone")
        if args.converter:
            print(f"  {kind}: {(seconds['converter'] + alone) / ours:.2f}x the speed of both steps")


def compare_quality(args: argparse.Namespace, work: Path) -> None:
    source = judge.smollm2()
    (work / "text").write_text(judge.wikitext("valid"))
    calibration = {"data": work / "text", "samples": args.samples, "tokens": 512}
    run_quarry(source, "F16", work / "ready")
    ready = work / "ready/model/model-F16.gguf"
    weigh: list[str | Path] = [
        "llama-imatrix",
        "-m",
        ready,
        "-f",
        work / "text",
        "-o",
        "{}/imatrix.gguf",
    ]
    weigh += ["-c", "512", "--chunks", str(args.samples), "-t", THREADS, "--no-ppl"]
    print("llama-imatrix", run_peer(weigh, work / "imatrix"), flush=True)

    # Of each pair, the second is judged against the first.
    pairs = []
    for kind in args.tuned:
        ours, other = work / f"Quarry {kind}", work / f"rtn {kind}"
        print(
            ours.name, run_quarry(source, kind, ours, "auto", calibration=calibration), flush=True
        )
        if kind.islower():
            run_quarry(source, kind, other)
            pairs.append({own.name: mlc_judge.load(own / "model", source) for own in (other, ours)})
            continue
        other = work / f"llama-quantize {kind}"
        run_peer(quantize(ready, kind, "--imatrix", work / "imatrix/imatrix.gguf"), other)
        pairs.append({other.name: judge.load(other), ours.name: judge.load(ours / "model")})
        print(
            "  bytes:",
            *(file.stat().st_size for own in (other, ours) for file in own.rglob("*.gguf")),
        )

    models = {name: model for pair in pairs for name, model in pair.items()}
    for name, windows in inputs.held_out(args.windows).items():
        predictions = [judge.predict(model, windows) for model in (source, *models.values())]
        kl = dict(zip(models, (own.kl for own in judge.compare(predictions, windows)), strict=True))
        for first, second in pairs:
            print(
                f"KL on {name:8} {first:22} {kl[first]:.4f}  {second:16} {kl[second]:.4f}"
                f" ({kl[second] / kl[first]:.2f}x)",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench convert", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*SHAPES, "quality"], help="default: all")
    parser.add_argument("--converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_0", "q4f16_1", "q8f32_1"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--tuned", nargs="+", default=["Q4_0", "Q4_K_M", "q4f16_1"], help="for quality"
    )
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--windows", type=int, default=16, help="and half as many of PIQA")
    args = parser.parse_args()
    for case in args.cases or [*SHAPES, "quality"]:
        with tempfile.TemporaryDirectory() as work:
            if case == "quality":
                compare_quality(args, Path(work))
            else:
                compare_times(case, args, Path(work))


if __name__ == "__main__":
    main()
