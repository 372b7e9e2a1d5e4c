"""A cluster under faults. Each run must end in the bytes of an undisturbed one."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
from families import edit_tensors
from harness import digests, finished_jobs, hiding, wait_for, with_mount


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    ("process", "step"),
    [
        ("worker", "put"),
        ("worker", "send"),
        ("coordinator", "put"),
        ("worker", "finish"),
        ("coordinator", "commit"),
        ("coordinator", "remove"),
        ("fetch", "deliver"),
    ],
)
def test_a_crash_on_each_side_of_each_durable_step(
    cluster, quick, quick_bytes, process, step, side
):
    quarry = cluster.quarry
    fired = quarry.folder / "fired"
    count = {"deliver": 1, "remove": 2, "commit": 14}.get(step, 6)
    crash = {process: {"QUARRY_CRASH_AT": f"{side}-{step}:{count}:{fired}"}}
    cluster.coordinator("--lease", 1, **crash.get("coordinator", {}))
    cluster.submit(quick)
    cluster.worker(**crash.get("worker", {}))
    cluster.until(lambda status: status["state"] == "done")
    if process == "fetch":
        quarry.start("fetch", cluster.run, "--out", quarry.out, **crash["fetch"]).wait()
        assert (quarry.out / "auto_round").exists() == (side == "after")
    assert fired.exists()
    assert cluster.finish() == quick_bytes
    done = finished_jobs(cluster.log())
    assert len(done) == len(set(done))


def test_random_kills_and_pauses(cluster, slow, slow_bytes):
    """QUARRY_FAULTS sets how many. Each run starts from nothing."""
    draw = random.Random(0)
    cluster.coordinator("--lease", 1)
    for name in "ab":
        cluster.worker("--save-every", 0.1, name=name)
    left = int(os.environ.get("QUARRY_FAULTS", "10"))
    while left > 0:
        cluster.submit(slow)
        while left > 0 and cluster.until(lambda _: True)["state"] == "running":
            time.sleep(draw.uniform(0.1, 0.9))
            members = list(cluster.members.values())
            victim = draw.choice(members + [child for own in members for child in own.children()])
            with contextlib.suppress(psutil.NoSuchProcess):
                if draw.random() < 0.3:
                    victim.suspend()
                    time.sleep(draw.uniform(0, 2))
                    victim.resume()
                else:
                    victim.kill()
                left -= 1
        assert cluster.finish() == slow_bytes
        tuned = [job for job in finished_jobs(cluster.log()) if job.startswith("tune")]
        assert len(tuned) == 3
        cluster.quarry("gc", "--keep", 0)


def is_tuning(status):
    return any(job["loss"] and job["fraction"] < 0.6 for job in status.get("running", []))


@pytest.mark.parametrize("whom", ["the worker", "all its processes"])
def test_a_draining_worker_saves_its_state_and_is_not_charged(cluster, slow, slow_bytes, whom):
    cluster.coordinator()
    cluster.submit(slow)
    worker = cluster.worker()
    cluster.until(is_tuning)
    for process in [worker, *(worker.children() if whom != "the worker" else [])]:
        process.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert cluster.finish() == slow_bytes
    log = cluster.log()
    assert "handed back" in log and "going on from its saved state" in log
    assert "will be retried" not in log


def test_a_hung_job_is_started_again(cluster, slow, slow_bytes):
    cluster.coordinator("--stall", 3)
    cluster.submit(slow)
    worker = cluster.worker()
    cluster.until(is_tuning)
    worker.children()[0].suspend()
    assert cluster.finish() == slow_bytes
    assert "no progress for 3 s" in cluster.log()


def test_a_job_that_kills_its_process_is_parked_and_resumed_alone(cluster, quick):
    cluster.coordinator()
    endless = {"format": "gptq", "quantize": {"iterations": 1_000_000}}
    cluster.submit(
        quick
        | {
            "eval": False,
            "outputs": [{"format": "auto_round", "quantize": {"method": "rtn"}}, endless],
        }
    )
    worker = cluster.worker()

    def kill_it(status):
        if any(job["loss"] for job in status.get("running", [])):
            worker.children()[0].kill()
        return status["state"] == "failed"

    status = cluster.until(kill_it)
    (parked,) = status["parked"]
    assert parked["job"] == "tune block 0 of gptq"
    assert len(parked["history"]) == 5 and "died of SIGKILL" in parked["history"][0]
    assert "Parked" in cluster.quarry("status", cluster.run).stdout
    before = cluster.log()
    assert "assemble auto_round" in finished_jobs(before)

    cluster.quarry("resume", cluster.run, "--set", "outputs.1.quantize.iterations=5", "--wait")
    assert not any("auto_round" in job for job in finished_jobs(cluster.log()[len(before) :]))


def test_a_worker_that_fails_every_job_is_set_aside(cluster, slow, slow_bytes):
    cluster.coordinator()
    cluster.worker(name="good")
    (cluster.quarry.folder / "cache-bad").write_text("a file, where it needs a folder")
    cluster.worker(name="bad")
    cluster.submit(slow)
    assert cluster.finish() == slow_bytes
    assert cluster.log().count("is set aside") == 1


def on_small_disk(folder):
    folder.mkdir(parents=True)
    return with_mount("-t tmpfs -o size=100m none", folder)


@pytest.mark.parametrize("whose", ["coordinator", "worker"])
def test_a_run_waits_out_a_full_disk(cluster, quick, quick_bytes, whose):
    quarry = cluster.quarry
    folder = quarry.home / "store" if whose == "coordinator" else quarry.folder / "cache-worker"
    under = {whose: on_small_disk(folder)}
    cluster.coordinator(under=under.get("coordinator", ()))
    if whose == "coordinator":
        cluster.submit(quick)
    else:
        worker = cluster.worker(under=under["worker"])
        wait_for(lambda: worker.name() == "quarry")
    filler = Path(f"/proc/{cluster.members[whose].pid}/root{folder}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(101 << 20))
    cluster.worker() if whose == "coordinator" else cluster.submit(quick)

    cluster.until_waiting("disk is full" if whose == "coordinator" else "No space left")
    filler.unlink()
    assert cluster.finish() == quick_bytes


def test_a_worker_checks_the_weights_that_it_downloads(cluster, quick, own_model):
    name = "model.layers.2.mlp.up_proj.weight"
    edit_tensors(own_model, lambda tensors: tensors[name][-1].fill_(float("nan")))
    cluster.coordinator()
    cluster.worker(under=hiding(own_model))
    cluster.submit(quick | {"model": own_model, "quantize": {"method": "rtn"}, "eval": False})
    status = cluster.until(lambda status: status["state"] != "running")
    assert f"{name} in model.safetensors has a weight that is NaN" in status["error"]


def damage(folder):
    """Each blob there, in place and at its size."""
    paths = [path for path in folder.rglob("*") if path.parent.name in ("blobs", "files")]
    assert paths
    for path in paths:
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            byte = file.read(1)[0]
            file.seek(-1, os.SEEK_CUR)
            file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize("shared", [False, True])
def test_damaged_blobs_are_made_again(cluster, quick, quick_bytes, shared):
    quarry = cluster.quarry
    store = quarry.folder / "shared" if shared else quarry.home / "store"
    cluster.coordinator(*["--store", store] * shared)
    cluster.worker()
    cluster.submit(quick | {"outputs": ["gptq"]})
    cluster.until(lambda status: status["state"] == "done")
    damage(store)
    if not shared:
        damage(quarry.folder / "cache-worker")
    assert "`quarry resume" in quarry("fetch", cluster.run, "--out", quarry.out, status=1).stderr
    assert not (quarry.out / "gptq").exists()

    cluster.submit(quick)
    assert cluster.finish() == quick_bytes
    log = cluster.log()
    assert "tune block 0 of auto_round: will be redone" in log and "will be retried" not in log


def test_a_local_run_makes_damaged_blobs_again(quarry, quick, quick_bytes):
    quarry.write(quick)
    quarry.run("--threads", 1)
    damage(quarry.home / "store")
    quarry.out = quarry.folder / "again"
    quarry.run("--threads", 1)
    assert digests(quarry.out / "auto_round") == quick_bytes
