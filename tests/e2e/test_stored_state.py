"""State folders that earlier versions wrote still open whole.

Whenever the stored format changes, add one of the new version, and keep the others:
    PYTHONPATH=. ./dev python tests/e2e/test_stored_state.py tests/e2e/states/NAME.tar.xz
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster
from harness import Quarry, digests
from hub_server import Hub
from models import make_model

# So that a state names neither the folder nor the host that it was made on.
DISGUISE = 'hostname host && mount --bind "$0" /mnt && exec "$@"'


def serve(quarry):
    quarry.under = ("unshare", "--mount", "--uts", "-r", "sh", "-c", DISGUISE, quarry.folder)
    quarry.env["QUARRY_HOME"] = "/mnt/home"
    cluster = Cluster(quarry)
    cluster.coordinator(under=quarry.under)
    return cluster


def start_worker(quarry):
    return quarry.start("worker", "--threads", 1, "--drain", 0, under=quarry.under)


def seen(cluster):
    """What a user can get of the finished run."""
    files, status = cluster.finish(), cluster.status()
    return {"files": files, "kl": status["outputs"][0]["eval"]["kl"], "log": cluster.log()}


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("states/*.tar.xz")), ids=lambda path: path.name
)
def test_a_stored_state_opens_whole(quarry, hub, archive):
    with tarfile.open(archive) as files:
        files.extractall(quarry.folder, filter="data")
    expected = json.loads((quarry.folder / "expected.json").read_text())
    cluster = serve(quarry)
    cluster.run = expected["done"]
    assert seen(cluster) == expected["seen"]
    assert "nightly" in quarry("watch", "list").stdout

    cluster.run = expected["cancelled"]
    assert cluster.status()["state"] == "cancelled"
    start_worker(quarry)
    quarry("resume", cluster.run)
    assert cluster.finish().keys() == expected["seen"]["files"].keys()
    assert digests(quarry.out / "auto_round") != expected["seen"]["files"]


def write_state(quarry, archive):
    model = make_model(quarry.folder / "model", vocab_size=64, hidden_size=32, intermediate_size=32)
    (model / "tokenizer.json").unlink()
    recipe = {
        "model": "/mnt/model",
        "calibration": {"samples": 4, "tokens": 32},
        "eval": {"samples": 2},
    }
    cluster = serve(quarry)
    expected = {"cancelled": cluster.submit(recipe | {"quantize": {"scheme": "W8A16"}})}
    quarry("cancel", cluster.run)
    worker = start_worker(quarry)
    expected |= {"done": cluster.submit(recipe), "seen": seen(cluster)}
    watch = {"schedule": "0 0 29 2 *", "sources": ["nobody"], "recipe": {"eval": False}}
    (quarry.folder / "nightly.yaml").write_text(json.dumps(watch))
    quarry("watch", "add", "nightly.yaml")
    for process in (worker, cluster.members["coordinator"]):
        process.terminate()
        process.wait()
    (quarry.folder / "expected.json").write_text(json.dumps(expected))
    (quarry.home / "token").unlink()
    shutil.rmtree(quarry.home / "cache", ignore_errors=True)
    with tarfile.open(archive, "w:xz") as files:
        for name in ("expected.json", "home", "model"):
            files.add(quarry.folder / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        runner, stand_in = Quarry(Path(folder)), Hub()
        runner.env |= stand_in.environment(Path(folder) / "hf")
        try:
            write_state(runner, sys.argv[1])
        finally:
            runner.stop_all()
            stand_in.close()
