"""Times Quarry beside its peers, as whole processes, and scores all through transformers.

Each tool runs once for each seed, with cold caches; the first seed gives its time and memory.
A peer's outputs and scores are kept, and those of later seeds are reused while its version stands.
"""

import argparse
import ctypes
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

from bench import inputs, judge
from bench.measure import Cost, measure, measure_quarry

CACHE = Path(os.environ["QUARRY_DEV_CACHE"])
REFERENCE = "auto-round"
WINDOWS = 64
PEERS = [REFERENCE, "llm-compressor"]


@dataclass
class Run:
    folder: Path
    cost: Cost
    reused: bool = False
    # By text.
    kl: dict[str, float] = field(default_factory=dict)


def setting_name(a: argparse.Namespace) -> str:
    threads = f"t{a.threads}{'-compiled' if a.compile else ''}"
    threads += f"-{a.windows}" if a.windows != WINDOWS else ""
    return f"{a.shape}-{a.blocks}-w{a.bits}-{a.samples}x{a.tokens}-{a.iterations}-{threads}"


class Benchmark:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args = args
        self.work = work
        self.model = work / "model"
        self.calibration = work / "calibration.jsonl"
        inputs.write_model(self.model, args.shape, args.blocks)
        inputs.write_calibration(self.calibration, args.samples, args.tokens)

    def run_peer(self, peer: str, seed: int, reuse: bool) -> Run:
        a = self.args
        if peer == REFERENCE:
            python, release = Path(sys.executable), f"{peer}-{version(peer)}"
            options = [f"--iterations={a.iterations}", f"--seed={seed}"]
            options += ["--compile"] if a.compile else []
        else:
            python = Path(os.environ["QUARRY_COMPRESSOR"], "bin/python")
            release, options = f"{python.parent.parent.name}-outputs", []
        kept = CACHE / release / f"{setting_name(a)}-s{seed}"
        if reuse and (kept / "cost.json").exists():
            return Run(kept, Cost(**json.loads((kept / "cost.json").read_text())), reused=True)

        out = self.work / f"{peer}-{seed}"
        script = Path(__file__).with_name(f"peer_{peer.replace('-', '')}.py")
        command = [*map(str, (python, script, self.model, self.calibration, out)), *options]
        command.append(f"--bits={a.bits}")
        cost = measure(command, self.work / "log", OMP_NUM_THREADS=str(a.threads))
        shutil.rmtree(kept, ignore_errors=True)
        if peer == REFERENCE:
            shutil.copytree(next(out.rglob("config.json")).parent, kept)
        else:
            subprocess.run([*command, f"--unpack-to={kept}"], check=True, capture_output=True)
        (kept / "cost.json").write_text(json.dumps(asdict(cost)))
        return Run(kept, cost)

    def run_quarry(self, tool: str, seed: int) -> Run:
        a = self.args
        method, *settings = tool.split(",")
        quantize = {"method": method, "scheme": f"W{a.bits}A16", "group_size": 64}
        if method == "autoround":
            quantize |= {"iterations": a.iterations, "batch_size": 8, "chain": "all"}
        recipe = {"model": self.model, "seed": seed, "quantize": quantize, "eval": False}
        recipe["calibration"] = {"data": self.calibration, "samples": a.samples, "tokens": a.tokens}
        options = [f"--threads={a.threads}", *(f"--set=quantize.{s}" for s in settings)]
        options += [f"--set={setting}" for setting in a.set]
        out = self.work / f"{tool}-{seed}"
        return Run(out / "auto_round", measure_quarry(recipe, out, options))

    def run(self, tool: str) -> list[Run]:
        runs: list[Run] = []
        draws_batches = tool not in ("gptq", "rtn", "llm-compressor")
        for seed in self.args.seeds if draws_batches else self.args.seeds[:1]:
            reuse = bool(runs) or self.args.reuse_peer
            runs.append(
                self.run_peer(tool, seed, reuse) if tool in PEERS else self.run_quarry(tool, seed)
            )
            print(f"{tool}, seed {seed}: {runs[-1].cost}", file=sys.stderr)
        return runs

    def score(self, runs: list[Run]) -> None:
        # M_MMAP_MAX and M_TRIM_THRESHOLD: fresh pages for all logits would double the time.
        ctypes.CDLL(None).mallopt(-4, 0)
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)
        new = [run for run in runs if not (run.folder / "kl.json").exists()]
        for text, windows in inputs.held_out(self.args.windows).items() if new else ():
            scores = judge.score(self.model, [run.folder for run in new], windows)
            for run, own in zip(new, scores, strict=True):
                run.kl[text] = own.kl
        for run in new:
            (run.folder / "kl.json").write_text(json.dumps(run.kl))
        for run in runs:
            run.kl = json.loads((run.folder / "kl.json").read_text())


def print_costs(results: dict[str, list[Run]]) -> None:
    base = next(iter(results.values()))[0].cost
    for tool, (run, *_) in results.items():
        print(
            f"{tool:16} {run.cost.seconds:7.1f} s  {run.cost.peak_bytes / 1e6:5.0f} MB"
            f"  {base.seconds / run.cost.seconds:5.2f}x the speed"
            f"  {run.cost.peak_bytes / base.peak_bytes:4.2f}x the memory"
            f"{'  (from an earlier run)' if run.reused else ''}",
            flush=True,
        )


def mean_kl(runs: list[Run]) -> dict[str, float]:
    return {text: statistics.mean(run.kl[text] for run in runs) for text in runs[0].kl}


def print_scores(results: dict[str, list[Run]]) -> None:
    for text, base in mean_kl(next(iter(results.values()))).items():
        for tool, runs in results.items():
            mean = mean_kl(runs)[text]
            each = ", ".join(f"{run.kl[text]:.5f}" for run in runs)
            print(f"{tool:16} KL on {text:8} {mean:.5f}  {mean / base:5.3f}x  ({each})")


def record(setting: str, results: dict[str, list[Run]]) -> None:
    """Each tool's latest figures, for the plot."""
    path = CACHE / "figures" / f"{setting}.json"
    path.parent.mkdir(exist_ok=True)
    figures = json.loads(path.read_text()) if path.exists() else {}
    for tool, runs in results.items():
        figures[tool] = {"seconds": runs[0].cost.seconds} | mean_kl(runs)
    path.write_text(json.dumps(figures))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    add = parser.add_argument
    add("--peers", nargs="*", choices=PEERS, default=[REFERENCE], help="ratios are to the first")
    add("--methods", nargs="*", default=["autoround"], help="Quarry's, such as auto,effort=2")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--shape", choices=["smollm2", "qwen3"], default="smollm2", help="qwen3 is only timed")
    add("--blocks", type=int, default=4, help="30 is all of SmolLM2")
    add("--bits", type=int, default=4)
    add("--samples", type=int, default=128)
    add("--tokens", type=int, default=512)
    add("--iterations", type=int, default=200)
    add("--windows", type=int, default=WINDOWS, help="held out, and half as many of PIQA")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for Quarry's recipe")
    add("--compile", action="store_true", help="run auto-round under torch.compile")
    add("--reuse-peer", action="store_true", help="take the peers' kept outputs and times")
    add("--no-scores", action="store_true", help="compare time and memory only")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as work:
        benchmark = Benchmark(args, Path(work))
        results = {tool: benchmark.run(tool) for tool in [*args.peers, *args.methods]}
        print_costs(results)
        if args.no_scores or args.shape != "smollm2":
            return
        benchmark.score([run for runs in results.values() for run in runs])
        print_scores(results)
        if not args.set:
            record(setting_name(args), results)


if __name__ == "__main__":
    main()
