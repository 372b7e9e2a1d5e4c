"""Real workers that run out of memory, and plans for models far larger than this machine."""

import json

import pytest
from harness import wait_for
from models import make_model

from bench.judge import ROOT
from bench.shapes import write_ids, write_shape


@pytest.fixture(scope="module")
def hungry(tmp_path_factory):
    """A slice of 1,024 tokens takes about a gigabyte here, and one of 16 next to nothing."""
    folder = tmp_path_factory.mktemp("hungry")
    shapes = {"hidden_size": 32, "intermediate_size": 65536, "num_hidden_layers": 1}
    ids = write_ids(folder / "ids.jsonl", 64, 16, 1000)
    return {
        "model": make_model(folder / "model", **shapes),
        "quantize": {"method": "autoround", "iterations": 1, "batch_size": 64},
        "calibration": {"data": ids, "samples": 64, "tokens": 16},
        "eval": False,
    }


def test_smaller_slices_save_a_run_and_the_report_says_so(quarry, hungry):
    quarry.write(hungry)
    notes = quarry.run("--memory", "700MB", "--threads", 1)["notes"]
    assert any(note.startswith("tune block 0 of auto_round ran out of memory") for note in notes)


def test_a_job_moves_to_a_larger_worker_or_fails_with_its_figure(quarry, hungry):
    quarry.write(hungry | {"calibration": hungry["calibration"] | {"samples": 4, "tokens": 256}})
    message = quarry("run", quarry.recipe, "--memory", "300MB", "--threads", 1, status=1).stderr
    assert "ran out of memory even in the smallest slices" in message
    assert "which has 300 MB. It needs about" in message

    coordinator = quarry.start("coordinator", "--listen", "127.0.0.1:0")
    wait_for(lambda: "listening" in coordinator.log.read_text())
    for memory in ("4GB", "300MB"):
        quarry.start("worker", "--memory", memory, "--threads", 1)
    assert json.loads(quarry("submit", quarry.recipe, "--wait", "--json").stdout)["state"] == "done"


@pytest.mark.parametrize(
    ("name", "shape", "gigabytes"),
    [("qwen3.6-27b-int8", "27b", 8), ("qwen3.6-35b-a3b-w4a16", "35b-a3b", 12)],
)
def test_the_large_recipes_are_planned_from_headers(quarry, name, shape, gigabytes, tmp_path):
    model = write_shape(tmp_path / "model", shape, hollow=True)
    ids = write_ids(tmp_path / "ids.jsonl", 160, 2048, 1000)
    quarry.recipe = ROOT / "recipes" / f"{name}.yaml"
    plan = quarry.plan("--set", f"model={model}", "--set", f"calibration.data={ids}")
    assert 1e9 < plan["memory_bytes"] < gigabytes * 1e9
    assert plan["jobs"]["stages"]["tune"] >= 64
