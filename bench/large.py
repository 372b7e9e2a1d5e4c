"""Measures hybrid, MoE and data-free runs on random weights: their memory beside the plan's
estimates, or their time beside auto-round's."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.judge import ROOT, smollm2
from bench.measure import Cost, measure, measure_quarry
from bench.shapes import write_ids, write_shape

SMALL_VOCABULARY = {"vocab_size": 49152}


@dataclass
class Case:
    shape: str
    changes: dict[str, Any]
    iterations: int
    batch_size: int = 8
    samples: int = 128
    tokens: int = 512
    bits: int = 4
    skip: list[str] = field(default_factory=list)
    peer: bool = False


def depth(blocks: int) -> dict[str, Any]:
    return {"num_hidden_layers": blocks}


SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 2, "head_dim": 128}
SMALL |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "vocab_size": 4096}
HYBRID = SMALL_VOCABULARY | depth(4)
CASES = {
    "27b": Case("27b", depth(4), 2, 1, 2, 2048, bits=8, skip=["linear_attn"]),
    "35b-a3b": Case("35b-a3b", depth(1), 2, 2, 8, 2048),
    "4-blocks": Case("0.8b", SMALL | depth(4), 4, tokens=64),
    "64-blocks": Case("0.8b", SMALL | depth(64), 4, tokens=64),
    "1280-samples": Case("0.8b", SMALL | depth(4), 4, samples=1280, tokens=64),
    "hybrid": Case("0.8b", HYBRID, 20, 1, 2, 2048, bits=8, skip=["linear_attn"], peer=True),
    "hybrid-short": Case("0.8b", HYBRID, 20, 4, 8, bits=8, skip=["linear_attn"], peer=True),
    "moe": Case("35b-a3b", SMALL_VOCABULARY | depth(1) | {"num_experts": 32}, 10, 4, 8, peer=True),
    "rtn": Case("0.8b", SMALL_VOCABULARY | depth(44), 0, peer=True),
}


def run_peer(case: Case, model: Path, ids: Path, work: Path) -> Cost:
    for file in smollm2().glob("tokenizer*"):
        shutil.copy(file, model)
    script = Path(__file__).with_name("peer_autoround.py")
    options = [f"--bits={case.bits}", f"--iterations={case.iterations}", "--group-size=128"]
    options += [f"--batch-size={case.batch_size}", *(f"--skip={name}" for name in case.skip)]
    threads = str(len(os.sched_getaffinity(0)))
    command: list[str | Path] = [sys.executable, script, model, ids, work / "peer", *options]
    os.sync()
    return measure(command, work / "log", OMP_NUM_THREADS=threads)


def run(name: str, case: Case, settings: list[str], work: Path) -> None:
    model = write_shape(work / "model", case.shape, **case.changes)
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    ids = write_ids(work / "ids.jsonl", case.samples, case.tokens, vocabulary)
    quantize = {"scheme": f"W{case.bits}A16", "skip": [f"*.{part}.*" for part in case.skip]}
    steps = {"method": "autoround", "iterations": case.iterations, "batch_size": case.batch_size}
    recipe = {
        "model": model,
        "quantize": quantize | (steps if case.iterations else {"method": "rtn"}),
        "calibration": {"data": ids, "samples": case.samples, "tokens": case.tokens},
        "eval": False,
    }
    os.sync()
    options = [f"--set={setting}" for setting in settings]
    # The plan's memory is that of one worker.
    cost = measure_quarry(recipe, work / "out", [*options, "--workers=1"])
    command = [str(ROOT / "build/bin/quarry"), "plan", str(work / "out/recipe.yaml"), "--json"]
    plan = json.loads(subprocess.check_output(command + options))
    size = json.loads((work / "out/report.json").read_text())["outputs"][0]["bytes"]
    print(
        f"{name}: a source of {(model / 'model.safetensors').stat().st_size / 1e6:.0f} MB,"
        f" {cost.seconds:.1f} s, {cost.peak_bytes / 1e6:.0f} MB of memory"
        f" (planned {plan['memory_bytes'] / cost.peak_bytes:.2f}x),"
        f" {size / 1e6:.1f} MB written (planned {plan['outputs'][0]['bytes'] / size:.4f}x)",
        flush=True,
    )
    if case.peer:
        peer = run_peer(case, model, ids, work)
        print(
            f"  auto-round: {peer.seconds:.1f} s, {peer.peak_bytes / 1e6:.0f} MB; Quarry has"
            f" {peer.seconds / cost.seconds:.2f}x its speed in"
            f" {cost.peak_bytes / peer.peak_bytes:.2f}x its memory",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench large", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory() as work:
            run(name, CASES[name], args.set, Path(work))


if __name__ == "__main__":
    main()
