"""Workers with a device. `plain` takes a GPU's paths through the stages, but on the CPU.

QUARRY_TEST_DEVICE names a real one to test in its place, such as cuda:0.
"""

import json
import os
import re
import signal

import pytest
from data import stored_windows
from families import add_mtp, make_variant
from harness import Quarry, digests, wait_for
from models import make_model

from bench import peer_lm_eval
from bench.shapes import write_ids

DEVICE = os.environ.get("QUARRY_TEST_DEVICE", "plain")
MIXED = "some jobs ran on a CPU and some on a GPU"


def run_on(device, folder, recipe):
    quarry = Quarry(folder)
    quarry.write(recipe)
    return quarry, quarry.run("--device", device, "--threads", 1)


def on_device(log):
    """The first word of each job that used one."""
    return {line[21:].split()[0] for line in log.splitlines() if "of device memory" in line}


@pytest.mark.parametrize("variant", ["gemma3_text", "qwen3_5_text", "qwen3_5_moe_text"])
def test_a_device_agrees_with_the_cpu(tmp_path, text, variant):
    # More than one range of the vocabulary.
    model = make_variant(tmp_path / "model", variant, vocab_size=5000)
    if variant == "qwen3_5_text":
        add_mtp(model)
    methods = {"rtn": {}, "refit": {}, "autoround": {"iterations": 8}}
    task = {"data": peer_lm_eval.FILES["piqa"], "limit": 30}
    recipe = {
        "model": model,
        "calibration": {"data": text, "samples": 16, "tokens": 64},
        "outputs": [
            {"format": "auto_round", "name": name, "quantize": {"method": name} | settings}
            for name, settings in methods.items()
        ],
        "eval": {"samples": 8, "tasks": [task]},
    }
    _, expected = run_on("cpu", tmp_path / "cpu", recipe)
    _, found = run_on(DEVICE, tmp_path / "device", recipe)
    assert not on_device(expected["log"])
    assert {"cache", "tune", "eval", "score"} <= on_device(found["log"])
    assert re.search("score the answers .* of device memory", found["log"])
    assert not {"calibrate", "pack", "assemble"} & on_device(found["log"])
    assert not any(MIXED in note for note in found["notes"])

    for ours, theirs in zip(found["outputs"], expected["outputs"], strict=True):
        scores, reference = ours["eval"], theirs["eval"]
        assert scores.keys() == reference.keys()
        if ours["name"] == "rtn":
            (answers,), (right,) = scores.pop("tasks").values(), reference.pop("tasks").values()
            assert answers == right
            assert scores.pop("scored") == reference.pop("scored")
            assert scores == pytest.approx(reference, rel=1e-3, abs=1e-5)
        else:
            assert scores["kl"] == pytest.approx(reference["kl"], rel=0.15)


def test_a_device_writes_the_cpus_text_and_repeats_itself(tmp_path, tiny):
    recipe = {"model": tiny, "calibration": {"data": "self", "samples": 16, "tokens": 32}}
    runs = [
        run_on(device, tmp_path / str(number), recipe | {"eval": False})[0]
        for number, device in enumerate(["cpu", DEVICE, DEVICE])
    ]
    assert digests(runs[1].out / "auto_round") == digests(runs[2].out / "auto_round")
    # The draws are the same, but the CPU may multiply in bf16, and a text goes its own way after
    # one token that differs.
    (expected,), (found,) = stored_windows(runs[0]), stored_windows(runs[1])
    assert len({row[1] for row in found}) > 8
    assert sum(abs(a[1] - b[1]) <= 5 for a, b in zip(expected, found, strict=True)) >= 14


@pytest.mark.parametrize("device", ["cuda:63", "xpu:63", "abacus"])
def test_a_worker_without_its_device_says_so_and_takes_no_job(quarry, cluster, quick, device):
    quarry.write(quick)
    result = quarry("run", quarry.recipe, "--device", f"cpu,{device}", status=2)
    assert f"no worker can run on {device}" in result.stderr
    assert "calibrate" not in result.stderr

    cluster.coordinator()
    cluster.submit(quick)
    result = quarry("worker", "--device", device, "--json", status=2)
    (message,) = result.stderr.splitlines()
    assert message.startswith("quarry: ") and device in message
    assert "claimed" not in result.stdout


@pytest.mark.parametrize(("first", "then"), [("cpu", DEVICE), (DEVICE, "cpu")])
def test_a_job_saved_on_one_kind_goes_on_on_the_other(quarry, quick, tmp_path, first, then):
    recipe = quick | {"quantize": {"method": "autoround", "iterations": 150}}
    quarry.write(recipe)
    words = "--out", quarry.out, "--threads", 1, "--save-every", 0.02
    run = quarry.start("run", quarry.recipe, "--device", first, *words)
    wait_for(lambda: "block 1 of auto_round: saved its state" in run.log.read_text())
    run.send_signal(signal.SIGTERM)
    assert run.wait(30) == 128 + signal.SIGTERM

    report = quarry.run("--device", then, "--threads", 1)
    assert "going on from its saved state" in report["log"]
    assert any(MIXED in note for note in report["notes"])
    _, undisturbed = run_on("cpu", tmp_path / "undisturbed", recipe)
    kl = undisturbed["outputs"][0]["eval"]["kl"]
    assert report["outputs"][0]["eval"]["kl"] == pytest.approx(kl, rel=0.15)


def test_a_job_that_outgrows_the_device_gets_a_cpu(quarry, tmp_path):
    """With `plain`, the limit holds for both, so the job fails there too."""
    shapes = {"hidden_size": 32, "intermediate_size": 65536, "num_hidden_layers": 1}
    ids = write_ids(tmp_path / "ids.jsonl", 4, 256, 1000)
    quarry.write(
        {
            "model": make_model(tmp_path / "model", **shapes),
            "quantize": {"method": "autoround", "iterations": 1},
            "calibration": {"data": ids, "samples": 4, "tokens": 256},
            "eval": False,
        }
    )
    words = "--device", "plain", "--memory", "300MB", "--threads", 1
    log = quarry("run", quarry.recipe, *words, status=1).stderr
    steps = ["on a GPU, and goes on in smaller", "goes on elsewhere", "on the largest worker"]
    places = [log.index(step) for step in steps]
    assert places == sorted(places)


def test_a_cpu_beside_a_device_does_only_what_does_not_suit_that(quarry, quick):
    quarry.write(quick)
    report = quarry.run("--device", f"cpu,{DEVICE}", "--threads", 1)
    assert not any(MIXED in note for note in report["notes"])
    assert "device_bytes" not in json.dumps(report["outputs"])
