"""Real processes are killed at seeded random moments; the result must not show it."""

import contextlib
import random
import signal
import time

import psutil
import pytest
from harness import Quarry, digests, finished_jobs, is_alive, wait_for

OPTIONS = ("--threads", 1, "--save-every", 0.05)


@pytest.fixture(scope="module")
def slow_recipe(tiny, text):
    return {
        "model": tiny,
        "quantize": {"iterations": 40},
        "calibration": {"data": text, "samples": 16, "tokens": 64},
        "eval": {"data": "self", "samples": 4},
        "outputs": [
            # Long enough to be stopped inside a block, after its log has shown a save.
            {"format": "auto_round", "quantize": {"method": "autoround", "iterations": 240}},
            {"format": "auto_round", "name": "refit", "quantize": {"method": "refit"}},
        ],
    }


@pytest.fixture(scope="module")
def undisturbed(slow_recipe, tmp_path_factory):
    quarry = Quarry(tmp_path_factory.mktemp("undisturbed"))
    quarry.write(slow_recipe)
    start = time.monotonic()
    report = quarry.run("--threads", 1)
    return outputs_in(quarry.out), report["outputs"], time.monotonic() - start


def outputs_in(out):
    return {name: digests(out / name) for name in ("auto_round", "refit") if (out / name).exists()}


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def assert_no_tuning_twice(log):
    tunings = [job for job in finished_jobs(log) if job.startswith("tune")]
    assert len(tunings) == len(set(tunings))


# Indices into `family` of a run with one worker.
VICTIMS = {"coordinator": slice(0, 1), "worker": slice(1, 2), "child": slice(2, 3), "all": slice(3)}


@pytest.mark.parametrize("victim", VICTIMS)
@pytest.mark.parametrize("seed", [0, 1])
def test_kill_during_run(quarry, slow_recipe, undisturbed, victim, seed):
    files, outputs, seconds = undisturbed
    quarry.write(slow_recipe)
    draw = random.Random(f"{victim}{seed}")
    run = None
    kills = 0
    for _ in range(4):
        run = run or quarry.start("run", quarry.recipe, "--out", quarry.out, *OPTIONS)
        time.sleep(draw.uniform(0, seconds / 4))
        wait_for(lambda run=run: run.poll() is not None or len(family(run)) == 3)
        if run.poll() is not None:
            break
        members = family(run)
        kill(members[VICTIMS[victim]])
        kills += 1
        if victim in ("coordinator", "all"):
            run.wait()
            run = None
            wait_for(lambda members=members: not any(map(is_alive, members)))
            assert outputs_in(quarry.out).items() <= files.items()
    assert kills > 0
    if run:
        assert run.wait(120) == 0, run.log.read_text()

    report = quarry.run(*OPTIONS)
    assert outputs_in(quarry.out) == files
    assert report["outputs"] == outputs
    assert_no_tuning_twice("".join(p.log.read_text() for p in quarry.started) + report["log"])
    assert not list((quarry.home / "store/scratch").glob("quarry-*"))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_stop_inside_a_block_and_go_on(quarry, slow_recipe, undisturbed, how):
    quarry.write(slow_recipe)
    run = quarry.start("run", quarry.recipe, "--out", quarry.out, "--workers", 2, *OPTIONS)
    wait_for(lambda: "block 1 of auto_round: saved its state" in run.log.read_text())
    members = family(run)
    assert len(members) == 5
    run.send_signal(how)
    if how == signal.SIGKILL:
        run.wait()
        wait_for(lambda: not any(map(is_alive, members)))
    else:
        assert run.wait(30) == 128 + how
        assert not any(member.is_running() for member in members)

    report = quarry.run(*OPTIONS)
    assert "going on from its saved state" in report["log"]
    assert "tune block 0 of auto_round" not in report["done"]
    assert outputs_in(quarry.out) == undisturbed[0]


@pytest.mark.parametrize("seed", [0, 1])
def test_kill_in_a_cluster(quarry, slow_recipe, undisturbed, seed):
    files, _, seconds = undisturbed
    quarry.write(slow_recipe)
    commands = [
        ("coordinator", "--listen", "127.0.0.1:0", "--lease", 2),
        *[("worker", *OPTIONS)] * 2,
    ]
    processes = [quarry.start(*command) for command in commands]
    wait_for(lambda: "listening" in processes[0].log.read_text())
    run = quarry("submit", quarry.recipe).stdout.strip()
    follower = quarry.start("logs", run, "--follow")
    wait_for(lambda: "jobs to do" in follower.log.read_text())

    draw = random.Random(seed)
    for victims in draw.sample([[0], [1], [2], [0, 1, 2]], 4):
        time.sleep(draw.uniform(0, seconds / 5))
        kill(processes[i] for i in victims)
        for i in victims:
            processes[i].wait()
            processes[i] = quarry.start(*commands[i])

    assert follower.wait(120) == 0
    wait_for(lambda: "listening" in processes[0].log.read_text())
    quarry("fetch", run, "--out", quarry.out)
    assert outputs_in(quarry.out) == files
    log = quarry("logs", run).stdout
    assert_no_tuning_twice(log)
    assert sum(job.startswith("tune") for job in finished_jobs(log)) == 6
