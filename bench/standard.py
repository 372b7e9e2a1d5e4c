"""Times Quarry beside auto-round, as whole processes, and scores both through transformers.

Each tool runs once for each seed, with cold caches; the first seed gives its time and memory.
auto-round's outputs are kept, and those of later seeds are reused while its version stands.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil

from bench import inputs, judge

PEER = "auto-round"


@dataclass
class Cost:
    seconds: float
    peak_bytes: int


def summed_pss(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_full_info().pss
    return total


def measure(command: list[str | Path], log: Path, **variables: str) -> Cost:
    peak = 0
    start = time.monotonic()
    with log.open("w") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables)
        while child.returncode is None:
            peak = max(peak, summed_pss(psutil.Process(child.pid)))
            # Reading PSS walks page tables, so long runs are sampled only once a second.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(timeout=min(1, 0.02 + (time.monotonic() - start) / 20))
    if child.returncode != 0:
        raise SystemExit(f"{command} failed:\n{log.read_text()[-2000:]}")
    return Cost(time.monotonic() - start, peak)


class Benchmark:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args = args
        self.work = work
        self.model = work / "model"
        self.calibration = work / "calibration.jsonl"
        inputs.write_model(self.model, args.shape, args.blocks)
        inputs.write_calibration(self.calibration, args.samples, args.tokens)

    def run_peer(self, seed: int, reuse: bool) -> tuple[Path, Cost | None]:
        a = self.args
        setting = f"{a.shape}-{a.blocks}-w{a.bits}-{a.samples}x{a.tokens}-{a.iterations}-s{seed}"
        kept = Path(os.environ["QUARRY_DEV_CACHE"], f"{PEER}-{version(PEER)}", setting)
        if reuse and kept.exists():
            return kept, None
        out = self.work / f"{PEER}-{seed}"
        script = Path(__file__).with_name("peer_autoround.py")
        options = [f"--bits={a.bits}", f"--iterations={a.iterations}", f"--seed={seed}"]
        options += ["--compile"] if a.compile else []
        cost = measure(
            [sys.executable, script, self.model, self.calibration, out, *options],
            self.work / "log",
            OMP_NUM_THREADS=str(a.threads),
        )
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(next(out.rglob("config.json")).parent, kept)
        return kept, cost

    def run_quarry(self, method: str, seed: int) -> tuple[Path, Cost]:
        a = self.args
        quantize = {"method": method, "scheme": f"W{a.bits}A16", "group_size": 64}
        if method == "autoround":
            quantize |= {"iterations": a.iterations, "batch_size": 8, "chain": "all"}
        calibration = {"data": str(self.calibration), "samples": a.samples, "tokens": a.tokens}
        recipe = self.work / "recipe.yaml"
        settings = {"seed": seed, "quantize": quantize, "calibration": calibration, "eval": False}
        recipe.write_text(json.dumps({"model": str(self.model)} | settings))
        out = self.work / f"{method}-{seed}"
        command: list[str | Path] = [judge.ROOT / "build/bin/quarry", "run", recipe, "--out", out]
        command += [f"--threads={a.threads}", *(f"--set={setting}" for setting in a.set)]
        with tempfile.TemporaryDirectory(dir=self.work) as home:
            return out / "auto_round", measure(command, self.work / "log", QUARRY_HOME=home)

    def run(self, tool: str) -> tuple[list[Path], Cost | None]:
        results = []
        # The other methods draw no random numbers.
        seeds = self.args.seeds if tool in (PEER, "autoround", "auto") else self.args.seeds[:1]
        for index, seed in enumerate(seeds):
            print(f"{tool}, seed {seed}", file=sys.stderr)
            reuse = index > 0 or self.args.reuse_peer
            results.append(
                self.run_peer(seed, reuse) if tool == PEER else self.run_quarry(tool, seed)
            )
            print(f"  {results[-1][1] or 'reused'}", file=sys.stderr)
        return [folder for folder, _ in results], results[0][1]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add("--methods", nargs="+", default=["autoround"], help="Quarry's methods")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--shape", choices=["smollm2", "qwen3"], default="smollm2", help="qwen3 is only timed")
    add("--blocks", type=int, default=4, help="30 is all of SmolLM2")
    add("--bits", type=int, default=4)
    add("--samples", type=int, default=128)
    add("--tokens", type=int, default=512)
    add("--iterations", type=int, default=200)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for Quarry's recipe")
    add("--compile", action="store_true", help="run auto-round under torch.compile")
    add("--reuse-peer", action="store_true", help="compare quality only, with its kept outputs")
    add("--no-scores", action="store_true", help="compare time and memory only")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as work:
        benchmark = Benchmark(args, Path(work))
        results = {tool: benchmark.run(tool) for tool in [PEER, *args.methods]}
        peer_cost = results[PEER][1]
        for tool, (_, cost) in results.items():
            if cost:
                line = f"{tool:11} {cost.seconds:7.1f} s  {cost.peak_bytes / 1e6:5.0f} MB"
                if peer_cost:
                    line += f"  {peer_cost.seconds / cost.seconds:5.2f}x the speed"
                    line += f"  {cost.peak_bytes / peer_cost.peak_bytes:4.2f}x the memory"
                print(line, flush=True)
        if args.no_scores or args.shape != "smollm2":
            return
        folders = [folder for own, _ in results.values() for folder in own]
        for text, windows in inputs.held_out().items():
            scores = iter(judge.score(benchmark.model, folders, windows))
            kls = {tool: [next(scores).kl for _ in own] for tool, (own, _) in results.items()}
            for tool, by_seed in kls.items():
                mean = statistics.mean(by_seed)
                ratio = mean / statistics.mean(kls[PEER])
                each = ", ".join(f"{kl:.5f}" for kl in by_seed)
                print(f"{tool:11} KL on {text:8} {mean:.5f}  {ratio:5.3f}x  ({each})", flush=True)


if __name__ == "__main__":
    main()
