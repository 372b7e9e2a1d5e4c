"""Measures download and upload of a 2 GB model on loopback, beside huggingface_hub."""

import argparse
import importlib
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.judge import ROOT, smollm2
from bench.measure import Cost, measure
from bench.shapes import write_ids, write_shape

PROBE = ROOT / "build/tests/hub_probe"
TOTAL = 2 * 10**9
DOWNLOAD = """import huggingface_hub
folder = huggingface_hub.snapshot_download("org/model")
"""
# What Quarry does, and the official client leaves out.
CHECK = """import concurrent.futures, hashlib, os, pathlib
def check(path):
    with path.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == path.resolve().name
        os.fsync(file)
list(concurrent.futures.ThreadPoolExecutor().map(check, pathlib.Path(folder).glob("*.safetensors")))
"""
UPLOAD = """import sys, huggingface_hub
huggingface_hub.create_repo("me/model", private=True)
huggingface_hub.upload_folder(repo_id="me/model", folder_path=sys.argv[1])
"""
SERVE = """"$0" coordinator --listen 127.0.0.1:0 &
trap "kill $!; wait" TERM
until "$0" submit "$1"; do kill -0 $! || exit 1; sleep 0.05; done
wait"""
QUARRY = ROOT / "build/bin/quarry"
Command = Sequence[str | Path]


def write_shards(folder: Path, shards: int) -> Path:
    folder.mkdir()
    for shard in range(shards):
        with (folder / f"model-{shard}.safetensors").open("wb") as file:
            for _ in range(TOTAL // shards // 10**7):
                file.write(os.urandom(10**7))
    return folder


def compare(
    hub: Any, tools: dict[str, Command], run: Callable[[Command, dict[str, str]], Cost], rounds: int
) -> None:
    """The tools take turns."""
    costs: dict[str, list[Cost]] = defaultdict(list)
    variables = hub.environment(hub.folder / "hf") | {"HF_TOKEN": hub.add_user()}
    for _ in range(rounds):
        for name, command in tools.items():
            hub.folder.mkdir()
            costs[name].append(run(command, variables))
            shutil.rmtree(hub.folder)
    for name, own in costs.items():
        times = [cost.seconds for cost in own]
        print(
            f"  {name:36} {statistics.median(times):5.2f} s ({min(times):.2f} to {max(times):.2f})"
            f" {max(cost.peak_bytes for cost in own) / 1e6:4.0f} MB",
            flush=True,
        )


def large_files(hub: Any, repository: str) -> dict[str, Any]:
    return {name: file for name, file in hub.files(repository).items() if hasattr(file, "oid")}


def compare_downloads(hub: Any, model: Path, ours: dict[str, Command], rounds: int) -> None:
    hub.push("org/model", model)
    blobs = hub.folder / "hf/hub/models--org--model/blobs"
    wanted = [blobs / file.oid for file in large_files(hub, "org/model").values()]

    def is_done() -> bool:
        return all(path.exists() for path in wanted)

    def run(command: Command, variables: dict[str, str]) -> Cost:
        os.sync()
        # A run would go on to quantize.
        cost = measure(
            command, hub.folder / "log", is_done if command[0] == "env" else None, **variables
        )
        assert is_done()
        return cost

    print(f"Download of {len(wanted)} large files")
    peers: dict[str, Command] = {
        "huggingface_hub": [sys.executable, "-c", DOWNLOAD],
        "huggingface_hub, hashed and synced": [sys.executable, "-c", DOWNLOAD + CHECK],
    }
    compare(hub, ours | peers, run, rounds)


def compare_uploads(hub: Any, folder: Path, ours: dict[str, Command], rounds: int) -> None:
    hub.push("org/expected", folder)
    wanted = large_files(hub, "org/expected")

    def run(command: Command, variables: dict[str, str]) -> Cost:
        # Finding new pages would cost the server more than all else.
        for file in wanted.values():
            with (hub.folder / file.oid).open("wb") as room:
                room.writelines([bytes(1 << 20)] * (len(file) >> 20))
        os.sync()
        cost = measure(command, hub.folder / "log", **variables)
        hub.audit("me/model")
        assert all(hub.files("me/model")[name].oid == file.oid for name, file in wanted.items())
        del hub.repositories["me/model"]
        return cost

    print(f"Upload of {len(wanted)} large files, {sum(map(len, wanted.values())) / 1e9:.2f} GB")
    peer: Command = [sys.executable, "-c", UPLOAD, folder]
    compare(hub, ours | {"huggingface_hub": peer}, run, rounds)


def quarry(home: Path, *words: str | Path) -> Command:
    return ["env", f"QUARRY_HOME={home}", QUARRY, *words]


def write_model(work: Path) -> Path:
    model = write_shape(work / "model", "llama-1b", num_hidden_layers=18)
    for file in smollm2().glob("tokenizer*"):
        shutil.copy(file, model)
    return model


def download(hub: Any, rounds: int, work: Path) -> None:
    recipe = work / "recipe.yaml"
    recipe.write_text("{model: org/model, quantize: {method: rtn}, eval: false}")
    command = quarry(hub.folder / "home", "run", recipe, "--out", hub.folder / "out")
    serve: Command = ["env", f"QUARRY_HOME={hub.folder}/home", "sh", "-c", SERVE, QUARRY, recipe]
    ours = {"quarry coordinator": serve, "quarry run, with its idle workers": command}
    compare_downloads(hub, write_model(work), ours, rounds)


def upload(hub: Any, rounds: int, work: Path) -> None:
    # Random weights predict no English.
    gate = {"max_source_perplexity": 1e30, "max_kl": 1e30}
    data = write_ids(work / "ids.jsonl", 2, 16, 1000)
    recipe = {
        "model": write_model(work),
        "outputs": [{"format": "gguf", "type": "BF16"}],
        "eval": {"data": data, "samples": 1, "tokens": 16, "gate": gate},
    }
    (work / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    home, out = work / "home", work / "out"
    measure(quarry(home, "run", work / "recipe.yaml", "--out", out), work / "log")
    run = json.loads((out / "report.json").read_text())["run"]
    command = quarry(home, "publish", run, "--repo", "me/model")
    compare_uploads(hub, out / "gguf", {"quarry publish": command}, rounds)


def shards(hub: Any, rounds: int, work: Path) -> None:
    """Quarry's client by itself, which is not told the digests."""
    model = write_shards(work / "model", 4)
    compare_downloads(hub, model, {"hub_probe": [PROBE, "fetch", "org/model"]}, rounds)
    settings = {"id": "me/model", "folder": str(model), "state": str(hub.folder / "state")}
    compare_uploads(hub, model, {"hub_probe": [PROBE, "publish", json.dumps(settings)]}, rounds)


def main() -> None:
    cases = {case.__name__: case for case in (download, upload, shards)}
    parser = argparse.ArgumentParser(prog="./dev bench hub", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(cases), help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sys.path.append(str(ROOT / "tests/e2e"))
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    for case in args.cases or cases:
        with tempfile.TemporaryDirectory() as work:
            hub = importlib.import_module("hub_server").Hub(Path(work) / "run")
            hub.chunk_size = 16 * 10**6
            cases[case](hub, args.rounds, Path(work))
            hub.close()
            assert not hub.violations


if __name__ == "__main__":
    main()
