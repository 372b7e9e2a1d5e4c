"""The cluster's commands, as separate processes on loopback."""

import json
import stat

import pytest
from harness import Quarry, digests, wait_for


@pytest.fixture
def address(quarry):
    coordinator = quarry.start("coordinator", "--listen", "127.0.0.1:0")
    wait_for(lambda: "listening" in coordinator.log.read_text())
    return coordinator.log.read_text().split()[-1]


def status(quarry, run):
    return json.loads(quarry("status", run, "--json").stdout)


def test_submit_cancel_resume_fetch(quarry, recipe, address, tmp_path):
    quarry.write(recipe)
    run = quarry("submit", quarry.recipe).stdout.strip()
    assert "waiting for a worker" in quarry("status", run).stdout
    assert "not finished" in quarry("fetch", run, "--out", quarry.out, status=1).stderr
    quarry("cancel", run)
    assert status(quarry, run)["state"] == "cancelled"

    worker = quarry.start("worker", "--device", "cpu", "--coordinator", address)
    quarry("resume", run, "--wait")
    assert f"{run}  done" in quarry("status").stdout
    assert "tune block 2 of auto_round: loss" in quarry("logs", run).stdout
    quarry("fetch", run, "--out", quarry.out)
    assert json.loads((quarry.out / "report.json").read_text()) == status(quarry, run)
    assert (quarry.out / "logs" / f"{run}.log").read_text() == quarry("logs", run).stdout
    again = json.loads(quarry("submit", quarry.recipe, "--wait", "--json").stdout)
    assert again["jobs"]["executed"] == 0

    local = Quarry(tmp_path / "local")
    local.write(recipe)
    local.run()
    assert digests(quarry.out / "auto_round") == digests(local.out / "auto_round")

    children = worker.children()
    worker.terminate()
    assert worker.wait(30) == 0
    assert children and not any(child.is_running() for child in children)


def test_cancel_stops_a_running_job(quarry, recipe, address):
    quarry.write(recipe)
    quarry.start("worker")
    run = quarry("submit", quarry.recipe, "--set", "quantize.iterations=1000000").stdout.strip()
    wait_for(lambda: any(job["loss"] for job in status(quarry, run).get("running", [])))
    quarry("cancel", run)
    quarry("submit", quarry.recipe, "--wait", timeout=60)


def test_a_failed_run_resumes_once_its_input_is_mended(quarry, recipe, address, text, tmp_path):
    (tmp_path / "short.txt").write_text("Too short. " * 60)
    quarry.write(recipe | {"calibration": recipe["calibration"] | {"data": "short.txt"}})
    quarry.start("worker")
    failed = quarry("submit", quarry.recipe, "--wait", status=2)
    assert "too little calibration text" in failed.stderr
    (tmp_path / "short.txt").write_text(text.read_text())
    quarry("resume", failed.stdout.strip(), "--wait")


def test_a_resumed_run_keeps_the_priority_that_it_had(quarry, recipe, address):
    def submit(name, scheme, priority):
        own = {"quantize": {"method": "rtn", "scheme": scheme}, "eval": False}
        quarry.write(recipe | own | {"outputs": [{"format": "gptq", "name": name}]})
        return quarry("submit", quarry.recipe, "--priority", priority).stdout.strip()

    later, urgent = submit("later", "W8A16", 1), submit("urgent", "W4A16", 2)
    quarry("cancel", urgent)
    quarry("resume", urgent, "--share", "2")
    worker = quarry.start("worker", "--json")
    quarry("logs", later, "-f")
    log = worker.log.read_text()
    assert log.rindex("urgent") < log.index("later")


def test_the_token_is_private_and_required(quarry, address, tmp_path):
    assert stat.S_IMODE((quarry.home / "token").stat().st_mode) == 0o600
    stranger = Quarry(tmp_path / "stranger")
    stranger.env["QUARRY_COORDINATOR"] = address
    assert "refused the token" in stranger("status", status=2).stderr
    stranger.env["QUARRY_TOKEN"] = "0" * 64
    assert "refused the token" in stranger("worker", status=2).stderr
    stranger.env["QUARRY_TOKEN"] = (quarry.home / "token").read_text()
    assert stranger("status", "--json").stdout.strip() == "[]"


def test_mistakes_are_named(quarry, recipe, address, tmp_path):
    quarry.write(recipe)
    assert "no run 'nonesuch'" in quarry("logs", "nonesuch", status=2).stderr
    assert "quarry submit" in quarry.refusal()
    assert "another quarry" in quarry("coordinator", "--listen", "127.0.0.1:0", status=2).stderr
    other = Quarry(tmp_path / "other")
    assert "in use" in other("coordinator", "--listen", address, status=2).stderr
    assert "with a port" in other("coordinator", "--listen", "127.0.0.1", status=2).stderr
    assert "needs TLS" in other("coordinator", "--listen", "0.0.0.0:0", status=2).stderr
    assert "no coordinator" in other("status", status=1).stderr
