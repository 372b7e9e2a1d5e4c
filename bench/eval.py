"""Times eval beside lm-eval and transformers. Each scores two models, SmolLM2 and its W4A16 output.

Quarry is timed as a whole process, with only the output cached. The peers' times leave out their
imports and loading, and they get the output unpacked to fp32, which is their fastest way.
lm-eval's answers are kept, for reuse while its version, the questions and the weights stand.
"""

import argparse
import hashlib
import json
import os
import shutil
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import AutoTokenizer

from bench import inputs, judge, peer_lm_eval
from bench.measure import measure

FORMAT = "compressed_tensors"
KEPT = Path(os.environ["QUARRY_DEV_CACHE"], f"lm-eval-{version('lm_eval')}")


class Benchmark:
    def __init__(self, work: Path, options: list[str]) -> None:
        self.work = work
        self.options = options
        self.run(False, work / "quantized")
        self.folders = [judge.smollm2(), work / "out" / FORMAT]
        self.models = [judge.load(folder) for folder in self.folders]

    def run(self, section: Any, home: Path) -> float:
        recipe = {
            "model": judge.smollm2(),
            "quantize": {"method": "rtn", "group_size": 64},
            "outputs": [FORMAT],
            "eval": section,
        }
        file = self.work / "recipe.yaml"
        file.write_text(json.dumps(recipe, default=str))
        command = [str(judge.ROOT / "build/bin/quarry"), "run", str(file), *self.options]
        cost = measure(
            [*command, f"--out={self.work / 'out'}"], self.work / "log", QUARRY_HOME=str(home)
        )
        return cost.seconds

    def quarry(self, **section: Any) -> tuple[float, Any]:
        """Seconds and scores."""
        text = self.work / "test.txt"
        text.write_text(judge.wikitext("test"))
        home = shutil.copytree(self.work / "quantized", self.work / "home")
        seconds = self.run({"data": text} | section, home)
        shutil.rmtree(home)
        return seconds, json.loads((self.work / "out/report.json").read_text())["outputs"][0][
            "eval"
        ]

    def text(self, samples: int, tokens: int) -> None:
        ours, found = self.quarry(samples=samples, tokens=tokens)
        windows = inputs.windows(judge.wikitext("test"), samples, tokens)
        start = time.monotonic()
        (expected,) = judge.compare([judge.predict(own, windows) for own in self.models], windows)
        theirs = time.monotonic() - start
        print_times(f"WikiText-2, {samples} x {tokens} tokens", ours, "transformers", theirs)
        for name, value in vars(expected).items():
            print(f"  {name:22} {found[name]:12.6f} {value:12.6f}")

    def kept_answers(self, name: str, rows: list[peer_lm_eval.Row]) -> list[Path]:
        """A file for each model."""
        files = []
        for folder in self.folders:
            weights = (folder / "model.safetensors").read_bytes()
            digest = hashlib.sha256(weights + json.dumps(rows).encode()).hexdigest()
            files.append(KEPT / f"{name}-{len(rows)}-{digest[:12]}.json")
        return files

    def task(self, name: str, limit: int | None, batch: int, reuse: bool) -> None:
        task = {"data": peer_lm_eval.FILES[name], "name": name, "limit": limit}
        ours, scores = self.quarry(samples=1, tokens=2, tasks=[task])
        rows = peer_lm_eval.hub_rows(name)[:limit]
        tokenizer = AutoTokenizer.from_pretrained(judge.smollm2())
        files = self.kept_answers(name, rows)
        reused = [file for file in files if reuse and file.exists()]
        KEPT.mkdir(exist_ok=True)
        start = time.monotonic()
        for model, file in zip(self.models, files, strict=True):
            if file not in reused:
                own = peer_lm_eval.answer(model, tokenizer, name, rows, batch)
                file.write_text(json.dumps(own))
        title = f"{name}, {len(rows)} questions"
        if reused:
            print(f"{title}: Quarry {ours:.1f} s, lm-eval's answers reused", flush=True)
        else:
            print_times(title, ours, "lm-eval", time.monotonic() - start)
        answers = [json.loads(file.read_text()) for file in files]
        for prefix, own in zip(("source_", ""), answers, strict=True):
            for score, key in (("accuracy", "acc"), ("accuracy_norm", "acc_norm")):
                found = scores["tasks"][name][prefix + score]
                print(f"  {prefix + score:22} {found:12.4f} {fmean(a[key] for a in own):12.4f}")


def print_times(title: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{title}: Quarry {ours:.1f} s, {peer} {theirs:.1f} s, {theirs / ours:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench eval", description=__doc__)
    add = parser.add_argument
    add("--windows", nargs="*", default=["32x512", "8x2048"], metavar="SAMPLESxTOKENS")
    add("--tasks", nargs="*", default=list(peer_lm_eval.FILES), choices=peer_lm_eval.FILES)
    add("--limit", type=int, help="the first questions of each task; all take half an hour")
    add("--batch-size", type=int, default=16, help="lm-eval's")
    add("--workers", type=int, default=1, help="Quarry's")
    add("--reuse-peer", action="store_true", help="take lm-eval's kept answers, and give no speed")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), [f"--workers={args.workers}"])
        for shape in args.windows:
            benchmark.text(*map(int, shape.split("x")))
        for task in args.tasks:
            benchmark.task(task, args.limit, args.batch_size, args.reuse_peer)


if __name__ == "__main__":
    main()
