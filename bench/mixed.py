"""Measures a target in bits beside evenly spaced blocks and auto-round's AutoScheme, on SmolLM2.

Every model is symmetric, in groups of 64, calibrated on the same text, and scored by Quarry's eval.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from safetensors import safe_open

from bench import inputs, judge
from bench.measure import measure

BLOCKS = 30
SCALE_BITS = 16 / 64
PEER = "auto-round"


def even(bits: float) -> dict[str, Any]:
    """Raises enough blocks by one bit to reach the target. Gate and up are half of a block."""
    low = math.floor(bits - SCALE_BITS)
    halves = math.ceil((bits - SCALE_BITS - low) * BLOCKS * 2)
    count = math.ceil(halves / 2)
    globs = [f"*.layers.{int((i + 0.5) * BLOCKS / count)}.*" for i in range(count)]
    if halves % 2:
        globs[count // 2] += ".gate_proj"
    rules = [{"layers": glob, "scheme": f"W{low + 1}A16"} for glob in globs]
    return {"scheme": f"W{low}A16", "overrides": rules}


def choice_of(folder: Path) -> dict[str, Any]:
    """Each layer's bits, from the shapes of its tensors."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        names = list(file.keys())
        widths = {name: file.get_slice(name).get_shape()[-1] for name in names}
    layers = [name.removesuffix(".qzeros") for name in names if name.endswith(".qzeros")]
    bits = {own: 32 * widths[f"{own}.qzeros"] // widths[f"{own}.scales"] for own in layers}
    return {"overrides": [{"layers": own, "scheme": f"W{bits[own]}A16"} for own in layers]}


class Benchmark:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args = args
        self.work = work
        self.calibration = work / "calibration.jsonl"
        inputs.write_calibration(self.calibration, args.samples, args.tokens)
        (work / "test.txt").write_text(judge.wikitext("test"))

    def peer(self) -> Path:
        a = self.args
        out = self.work / f"{PEER}-{a.bits}-{a.samples}x{a.tokens}-{a.iterations}x{a.batch_size}"
        if not list(out.rglob("config.json")):
            script = Path(__file__).with_name("peer_autoround.py")
            command = [*map(str, (sys.executable, script, judge.smollm2(), self.calibration, out))]
            command += [f"--iterations={a.iterations}", f"--batch-size={a.batch_size}"]
            command.append(f"--mean-bits={a.bits - SCALE_BITS}")
            cost = measure(command, self.work / "log", AR_AUTO_SCHEME_CACHE=str(out / "scores"))
            print(f"{PEER}: {cost}", file=sys.stderr)
        return next(out.rglob("config.json")).parent

    def quarry(self, **keys: Any) -> Any:
        a = self.args
        recipe = {
            "model": judge.smollm2(),
            "calibration": {"data": self.calibration, "samples": a.samples, "tokens": a.tokens},
            "eval": {"data": self.work / "test.txt", "samples": a.windows, "tokens": 512},
        }
        file = self.work / "recipe.yaml"
        file.write_text(json.dumps(recipe | keys, default=str))
        command = [str(judge.ROOT / "build/bin/quarry"), "run", str(file), f"--out={self.work}/out"]
        home = os.environ | {"QUARRY_HOME": str(self.work / "home")}
        result = subprocess.run([*command, "--json"], env=home, capture_output=True, text=True)
        if result.returncode != 0:
            raise SystemExit(result.stderr[-2000:])
        return json.loads(result.stdout)["outputs"][0]

    def tune(self, method: str, choice: str) -> Any:
        a = self.args
        settings: dict[str, Any] = {"method": method, "group_size": 64}
        if method == "autoround":
            settings |= {"iterations": a.iterations, "batch_size": a.batch_size}
        if choice == "target":
            return self.quarry(quantize=settings | {"target": {"bits": a.bits}})
        rules = even(a.bits) if choice == "even" else choice_of(self.peer())
        return self.quarry(quantize=settings | rules)


def show(tuner: str, choice: str, output: Any) -> None:
    scores = output["eval"]
    bits = f"  {output['budget']['bits']:.4f} bits" if "budget" in output else ""
    print(
        f"{tuner:12} {choice:12} {output['bytes'] / 1e6:7.2f} MB"
        f"  KL {scores['kl']:.4f} ± {scores['kl_stderr']:.4f}{bits}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench mixed", description=__doc__)
    add = parser.add_argument
    choices = ["target", "even", "AutoScheme"]
    add("--bits", type=float, default=3.5, help="with the scales")
    add("--methods", nargs="*", default=["auto"], help="Quarry's")
    add("--choices", nargs="*", default=choices, choices=choices, help="of schemes, for each")
    add("--no-peer", action="store_true", help="do not score auto-round's own output")
    add("--samples", type=int, default=32)
    add("--tokens", type=int, default=256)
    add("--iterations", type=int, default=10, help="for auto-round and method autoround")
    add("--batch-size", type=int, default=2)
    add("--windows", type=int, default=16, help="of 512 held-out tokens")
    add("--keep", type=Path, metavar="FOLDER", help="for all work, so that a later run reuses it")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        work = (args.keep or Path(folder)).resolve()
        work.mkdir(exist_ok=True)
        benchmark = Benchmark(args, work)
        for method in args.methods:
            for choice in args.choices:
                show(method, choice, benchmark.tune(method, choice))
        if not args.no_peer:
            show(PEER, "AutoScheme", benchmark.quarry(compare=[benchmark.peer()]))


if __name__ == "__main__":
    main()
