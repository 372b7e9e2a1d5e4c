"""Times every command, method and format, alone and on a cluster, and shows where time goes."""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import inputs
from bench.judge import DATA, ROOT, smollm2, wikitext
from bench.shapes import write_shape

QUARRY = ROOT / "build/bin/quarry"
# Changes to a Llama. The odd one's sizes are primes times 32.
RANDOM: dict[str, dict[str, Any]] = {
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2},
    "odd": {"hidden_size": 416, "intermediate_size": 1184, "num_attention_heads": 13},
}
METHODS = ["rtn", "kquant", "gptq", "auto", "autoround"]
FORMATS = ["auto_round", "gptq", "awq", "compressed_tensors", "onnx", "gguf", "mlc"]
SAMPLES = 8

Recipe = dict[str, Any]


def write_model(folder: Path, name: str) -> Path:
    if name == "smollm2":
        inputs.write_model(folder, name, 4)
        return folder
    same: dict[str, Any] = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 2048,
    }
    blocks = 2 if name == "tiny" else 5
    write_shape(folder, "llama-1b", num_hidden_layers=blocks, **RANDOM[name] | same)
    for file in smollm2().glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


def recipes(work: Path, times: int) -> dict[str, Recipe]:
    """With `times` the usual samples, text and questions."""
    text = work / f"text-{times}.txt"
    text.write_text(wikitext("valid")[: 100_000 * times])
    data = {"data": text, "samples": SAMPLES * times, "tokens": 128}
    base: Recipe = {"quantize": {"method": "rtn"}, "calibration": data, "eval": False}
    rows = {name: base | {"quantize": {"method": name}} for name in METHODS}
    rows["autoround"]["quantize"] |= {"iterations": 10}
    rows["target"] = base | {"quantize": {"method": "rtn", "target": {"bits": 4}}}
    rows["self"] = rows["gptq"] | {"calibration": data | {"data": "self"}}
    task = {"data": DATA / "piqa/valid.jsonl", "limit": SAMPLES * times}
    rows["eval"] = base | {"eval": data | {"tasks": [task]}}
    return rows | {f"as {name}": base | {"outputs": name} for name in FORMATS if times == 1}


class Home:
    """An empty state folder, in which it times commands."""

    def __init__(self, work: Path) -> None:
        self.folder = work / "home"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.environment = os.environ | {"QUARRY_HOME": str(self.folder / "state")}
        self.output = ""

    def time(self, *words: str | Path) -> float:
        start = time.monotonic()
        done = subprocess.run(
            [QUARRY, *words], env=self.environment, cwd=self.folder, capture_output=True, text=True
        )
        if done.returncode != 0:
            raise SystemExit(f"{words} failed:\n{done.stderr[-2000:]}")
        self.output = done.stdout + done.stderr
        return time.monotonic() - start

    def write(self, recipe: Recipe) -> str:
        (self.folder / "r.yaml").write_text(json.dumps(recipe, default=str))
        return "r.yaml"

    @contextlib.contextmanager
    def cluster(self) -> Iterator[None]:
        def start(*words: str) -> subprocess.Popen[bytes]:
            pipe = subprocess.DEVNULL
            return subprocess.Popen([QUARRY, *words], env=self.environment, stderr=pipe)

        processes = [start("coordinator", "--listen", "127.0.0.1:0"), start("worker")]
        try:
            time.sleep(1.5)  # Starting them is not what a cluster's user waits for.
            yield
        finally:
            for process in reversed(processes):
                process.terminate()
                process.wait()


def stages(log: str) -> str:
    seconds: Counter[str] = Counter()
    for stage, own in re.findall(r"^\S+ +(\w+).*: done in ([\d.]+) s", log, re.MULTILINE):
        seconds[stage] += round(100 * float(own))
    return ", ".join(f"{stage} {own / 100:.2f}" for stage, own in seconds.most_common(4))


def time_commands(work: Path, recipe: Recipe) -> None:
    def show(*words: str | Path, rounds: int = 5) -> None:
        seconds = min(home.time(*words) for _ in range(rounds))
        print(f"  {words[0]:12}{seconds * 1000:8.0f} ms", flush=True)

    home = Home(work)
    file = home.write(recipe)
    for words in (["--help"], ["schema"], ["completion", "bash"], ["plan", file]):
        show(*words)
    show("init", recipe["model"], rounds=1)
    show("certify", "localhost", "--out", "secrets", rounds=1)
    with home.cluster():
        home.time("submit", file, "--wait")
        run = home.output.split()[0]
        for words in (["status"], ["health"], ["logs", run], ["cancel", run], ["resume", run]):
            show(*words)
        for words in (["watch", "list"], ["gc"], ["fetch", run, "--out", "out"], ["backup", "b"]):
            show(*words, rounds=1)
        show("compare", "out")
        held_out = [f"--set={key}={value}" for key, value in recipe["calibration"].items()]
        show("eval", "out/auto_round", "--source", recipe["model"], *held_out, rounds=1)


def time_runs(work: Path, model: Path, only: list[str]) -> None:
    print(f"  {'seconds':22}{'run':>7}{'cluster':>9}{'10x data':>10}  the run's jobs")
    larger = recipes(work, 10)
    for name, recipe in recipes(work, 1).items():
        if only and name.removeprefix("as ") not in only:
            continue
        home = Home(work)
        alone = home.time("run", home.write(recipe | {"model": model}))
        jobs = stages(home.output)
        home = Home(work)
        with home.cluster():
            served = home.time("submit", home.write(recipe | {"model": model}), "--wait")
            served += home.time("fetch", home.output.split()[0], "--out", "out")
        large = ""
        if name in larger:
            home = Home(work)
            large = f"{home.time('run', home.write(larger[name] | {'model': model})):.2f}"
        print(f"  {name:22}{alone:7.2f}{served:9.2f}{large:>10}  {jobs}", flush=True)


def main() -> None:
    models = ["tiny", "smollm2", "odd"]
    parser = argparse.ArgumentParser(prog="./dev bench width", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--only", nargs="+", default=[], help="rows to run, such as auto or gguf")
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            model = write_model(work / "model", name)
            print(name, flush=True)
            time_commands(work, recipes(work, 1)["rtn"] | {"model": model})
            time_runs(work, model, args.only)


if __name__ == "__main__":
    main()
