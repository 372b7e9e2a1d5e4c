"""Reuse, determinism, and what a run leaves in its folder."""

import json
import os
import pty
import shutil
import subprocess

import psutil
import pytest
from harness import QUARRY, Quarry, digests, wait_for
from models import make_model

# Enough tokens for several parts, the last of them short.
IN_PARTS = {
    "calibration": {"data": "self", "samples": 175, "tokens": 96},
    "eval": {"samples": 85},
}


@pytest.mark.parametrize("method", ["autoround", "gptq", "refit"])
def test_workers_and_threads_do_not_change_the_bytes(recipe, method, tmp_path):
    results = []
    for workers, threads in [(1, 1), (2, 1), (1, 3)]:
        quarry = Quarry(tmp_path / f"{workers}-{threads}")
        quarry.write(recipe | IN_PARTS)
        settings = ["--set", "quantize.chain=2", "--set", f"quantize.method={method}"]
        report = quarry.run("--workers", workers, "--threads", threads, *settings)
        results.append((digests(quarry.out / "auto_round"), report["outputs"]))
    assert results[0] == results[1] == results[2]


def test_a_run_without_data_takes_a_worker_for_each_core(quarry, tiny, tmp_path):
    outputs = ["auto_round", "onnx", "gguf", "mlc"]
    quarry.write({"model": tiny, "quantize": {"method": "rtn"}, "outputs": outputs, "eval": False})
    quarry.run()
    env = quarry.env | {"QUARRY_HOME": str(tmp_path / "other")}
    run = psutil.Popen([QUARRY, "run", quarry.recipe, "--out", tmp_path / "many"], env=env)
    wait_for(lambda: len(run.children()) == min(8, len(os.sched_getaffinity(0))), 30)
    assert run.wait(60) == 0
    for name in outputs:
        assert digests(tmp_path / "many" / name) == digests(quarry.out / name)


def test_a_finished_recipe_executes_nothing_even_from_another_path(quarry, recipe, own_model):
    quarry.write(recipe)
    first = quarry.run()
    total = first["jobs"]["total"]
    assert first["jobs"] == {"total": total, "executed": total, "cached": 0}
    files = digests(quarry.out / "auto_round")
    (quarry.out / "auto_round/model.safetensors").write_text("damaged")
    for model in (recipe["model"], own_model):
        again = quarry.run("--set", f"model={model}")
        assert again["jobs"] == {"total": total, "executed": 0, "cached": total}
        assert again["outputs"] == first["outputs"]
        assert digests(quarry.out / "auto_round") == files


@pytest.mark.parametrize(
    ("setting", "retuned"),
    [("chain=all", [1, 2]), ("chain=2", [1]), ("chain=1", [1]), ("method=rtn", [1])],
)
def test_an_override_reruns_only_what_depends_on_it(quarry, recipe, setting, retuned, tmp_path):
    quarry.write(recipe)
    before = ["--set", f"quantize.{setting}"]
    quarry.run(*before)
    change = ["--set", "quantize.overrides=[{layers: '*.1.mlp.down_proj', scheme: W8A16}]"]
    done = quarry.run(*before, *change)["done"]
    for stage in ("tune", "pack"):
        expected = [f"{stage} block {block} of auto_round" for block in retuned]
        assert [job for job in done if job.startswith(stage)] == expected
    assert not [job for job in done if job.startswith("eval") and job.endswith("the source")]

    fresh = Quarry(tmp_path / "fresh")
    fresh.write(recipe)
    fresh.run(*before, *change)
    assert digests(fresh.out / "auto_round") == digests(quarry.out / "auto_round")


@pytest.mark.parametrize("method", ["gptq", "refit"])
def test_inputs_made_while_tuning_are_rebuilt_to_the_same_bytes(quarry, recipe, method, tmp_path):
    fresh = Quarry(tmp_path / "fresh")
    for runner in (quarry, fresh):
        runner.write(recipe | IN_PARTS | {"quantize": {"method": method, "chain": "all"}})
    change = ["--set", "quantize.overrides=[{layers: '*.2.mlp.down_proj', scheme: W3A16}]"]
    rebuilt = "cache block 1 of auto_round, part 3/3"
    quarry.run()
    assert rebuilt in quarry.run(*change)["done"]
    report = fresh.run(*change)
    assert rebuilt not in report["done"]
    assert report["jobs"]["cached"] == 0
    assert digests(fresh.out / "auto_round") == digests(quarry.out / "auto_round")


def test_new_weights_or_a_new_seed_are_not_served_from_the_cache(quarry, recipe, own_model):
    quarry.write(recipe | {"model": own_model, "eval": False})
    weights = set()
    for step in range(3):
        if step == 2:
            make_model(own_model, seed=1)
        assert quarry.run("--set", f"seed={min(step, 1)}")["outputs"][0]["eval"] is None
        weights.add(digests(quarry.out / "auto_round")["model.safetensors"])
    assert len(weights) == 3


def test_a_lost_store_is_recomputed(quarry, recipe):
    quarry.write(recipe)
    quarry.run()
    files = digests(quarry.out / "auto_round")
    shutil.rmtree(quarry.home / "store")
    shutil.rmtree(quarry.out)
    quarry.run()
    assert digests(quarry.out / "auto_round") == files


def test_side_files_arrive_and_nothing_else(quarry, recipe, tmp_path):
    model = make_model(tmp_path / "model", shard="300KB")
    wanted = ["chat_template.jinja", "x_config.json", "additional_chat_templates/tools.jinja"]
    (model / "additional_chat_templates").mkdir()
    for name in [*wanted, "credentials.json", "optimizer.pt", "README.md"]:
        (model / name).write_text("{}")
    quarry.write(recipe | {"model": model, "quantize": {"method": "rtn"}})
    planned = quarry.plan()["outputs"][0]["bytes"]
    assert quarry.run()["outputs"][0]["bytes"] == pytest.approx(planned, rel=0.02)
    folder = quarry.out / "auto_round"
    found = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    usual = {"config.json", "generation_config.json", "quantization_config.json", "tokenizer.json"}
    assert found == {"model.safetensors", *usual, *wanted}


def test_the_users_own_files_are_never_lost(quarry, recipe):
    quarry.write(recipe | {"quantize": {"method": "rtn"}})
    notes = quarry.out / "auto_round/README.md"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    assert "Quarry did not write it" in quarry.refusal("--out", quarry.out)
    notes.unlink()
    quarry.run()
    notes.write_text("mine")
    notes.with_name("generation_config.json").write_text("mended")
    # As a kill leaves it on a file system that cannot exchange two folders.
    notes.parent.rename(quarry.out / ".quarry/auto_round.old")
    run = quarry.run("--set", "quantize.scheme=W8A16")["run"]
    edited = (quarry.out / "edited" / run / "auto_round").iterdir()
    assert {path.name: path.read_text() for path in edited} == {"generation_config.json": "mended"}
    assert json.loads(notes.with_name("quantization_config.json").read_text())["bits"] == 8
    assert notes.read_text() == "mine"


def test_a_second_run_waits_for_the_first(quarry, recipe):
    quarry.write(recipe)
    runs = [quarry.start("run", quarry.recipe, "--out", f"out{i}") for i in range(2)]
    assert [run.wait(120) for run in runs] == [0, 0]
    reports = [json.loads((quarry.folder / f"out{i}/report.json").read_text()) for i in range(2)]
    assert min(report["jobs"]["executed"] for report in reports) == 0


def test_progress_is_live_only_on_a_terminal(quarry, recipe):
    quarry.write(recipe)
    assert "\x1b" not in quarry.run()["log"]

    screen, terminal = pty.openpty()
    command = [
        QUARRY,
        "run",
        quarry.recipe,
        "--out",
        quarry.out,
        "--set",
        "quantize.iterations=300",
    ]
    env = quarry.env | {"TERM": "xterm"}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=terminal, text=True
    ) as run:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as reader, pytest.raises(OSError):
            while True:
                shown += reader.read(4096)
        table = run.stdout.read()
    assert all(word in shown for word in (b"\x1b[J", b"tune block", b"loss", b"##>"))
    assert all(word in table for word in ("KL", "perplexity", "kB", str(quarry.out / "auto_round")))
