"""Measures download and upload of a 2 GB model on loopback, beside huggingface_hub."""

import argparse
import importlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.judge import ROOT
from bench.measure import Cost, measure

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
list(concurrent.futures.ThreadPoolExecutor().map(check, pathlib.Path(folder).iterdir()))
"""
UPLOAD = """import sys, huggingface_hub
huggingface_hub.create_repo("me/model", private=True)
huggingface_hub.upload_folder(repo_id="me/model", folder_path=sys.argv[1])
"""
COPY = 'cp -r --reflink=never "$0" "$1" && sync'
Command = Sequence[str | Path]


def write_model(folder: Path, shards: int) -> Path:
    folder.mkdir()
    for shard in range(shards):
        with (folder / f"model-{shard}.safetensors").open("wb") as file:
            for _ in range(TOTAL // shards // 10**7):
                file.write(os.urandom(10**7))
    return folder


def compare(
    hub: Any,
    tools: dict[str, Command],
    prepare: Callable[[], None],
    check: Callable[[], None],
    rounds: int,
) -> None:
    """The tools take turns. Quarry is the first."""
    costs: dict[str, list[tuple[Cost, float]]] = defaultdict(list)
    variables = hub.environment(hub.folder / "hf") | {"HF_TOKEN": hub.add_user()}
    for _ in range(rounds):
        for name, command in tools.items():
            hub.folder.mkdir()
            prepare()
            os.sync()
            before = time.process_time()
            cost = measure(command, hub.folder / "log", **variables)
            costs[name].append((cost, time.process_time() - before))
            check()
            shutil.rmtree(hub.folder)
    ours = statistics.median(cost.seconds for cost, _ in costs["Quarry"])
    for name, own in costs.items():
        times = [cost.seconds for cost, _ in own]
        print(
            f"  {name:36} {statistics.median(times):5.2f} s ({min(times):.2f} to {max(times):.2f})"
            f" {statistics.median(times) / ours:5.2f}x"
            f" {max(cost.peak_bytes for cost, _ in own) / 1e6:4.0f} MB;"
            f" the server took {statistics.median(used for _, used in own):.2f} s of CPU",
            flush=True,
        )


def run_case(shards: int, rounds: int, work: Path) -> None:
    model = write_model(work / "model", shards)
    hub = importlib.import_module("hub_server").Hub(work / "run")
    hub.chunk_size = 16 * 10**6
    hub.push("org/model", model)
    digests = {name: file.oid for name, file in hub.files("org/model").items()}

    def check_download() -> None:
        found = work.glob("run/hf/hub/*/snapshots/*/*")
        assert {path.name: path.resolve(strict=True).name for path in found} == digests

    def make_room() -> None:
        """Finding new pages would cost the server more than all else."""
        for digest in digests.values():
            with (hub.folder / digest).open("wb") as file:
                file.writelines([bytes(10**7)] * (TOTAL // shards // 10**7))

    def check_upload() -> None:
        hub.audit("me/model")
        assert {name: hub.files("me/model")[name].oid for name in digests} == digests
        del hub.repositories["me/model"]

    os.sync()
    copy = measure(["sh", "-c", COPY, model, work / "copy"], work / "log")
    shutil.rmtree(work / "copy")
    print(f"cp and sync: {copy.seconds:.2f} s")

    print(f"Download of {shards} x {TOTAL / shards / 1e9:g} GB")
    tools: dict[str, Command] = {
        "Quarry": [PROBE, "fetch", "org/model"],
        "huggingface_hub": [sys.executable, "-c", DOWNLOAD],
        "huggingface_hub, hashed and synced": [sys.executable, "-c", DOWNLOAD + CHECK],
    }
    compare(hub, tools, lambda: None, check_download, rounds)

    print(f"Upload of {shards} x {TOTAL / shards / 1e9:g} GB")
    upload = {"id": "me/model", "folder": str(model), "state": str(work / "run/state")}
    tools = {
        "Quarry": [PROBE, "publish", json.dumps(upload)],
        "Quarry, checking known digests": [
            PROBE,
            "publish",
            json.dumps(upload | {"digests": digests}),
        ],
        "huggingface_hub": [sys.executable, "-c", UPLOAD, model],
    }
    compare(hub, tools, make_room, check_upload, rounds)
    hub.close()
    assert not hub.violations


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench hub", description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sys.path.append(str(ROOT / "tests/e2e"))
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    for shards in args.shards:
        with tempfile.TemporaryDirectory() as work:
            run_case(shards, args.rounds, Path(work))


if __name__ == "__main__":
    main()
