"""A cluster whose hosts are network namespaces, and what a coordinator shows to whom."""

import json
import os
import shutil
import stat
import subprocess
import time
import urllib.error
import urllib.request

import pytest
from harness import Quarry, digests, wait_for

HEALTH = """syntax = "proto3"; package grpc.health.v1;
message Request {} message Reply { int32 status = 1; }
service Health { rpc Check(Request) returns (Reply); }"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


@pytest.fixture
def hosts():
    """Two namespaces, at 10.77.0.1 and 10.77.0.2, with nothing but the link between them."""
    names = [f"quarry-{os.getpid()}-{end}" for end in "ab"]
    for name in names:
        ip(f"netns add {name}")
    try:
        ip(f"link add name wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev wire")
            ip(f"-n {name} link set dev wire up")
            ip(f"-n {name} link set dev lo up")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}")


def on_host(name, *hidden):
    """A host that does not see these folders."""
    mounts = "".join(f"mount -t tmpfs none '{folder}' && " for folder in hidden)
    return "ip", "netns", "exec", name, "sh", "-c", mounts + 'exec "$@"', "sh"


def test_a_run_across_hosts_with_tls_and_partitions(cluster, hosts, slow, slow_bytes, tmp_path):
    quarry, (near, far) = cluster.quarry, hosts
    secrets, mine = tmp_path / "secrets", tmp_path / "mine"
    quarry("certify", "10.77.0.1", "--out", secrets)
    model = shutil.copytree(slow["model"], mine / "model")
    (model / "notes.txt").write_text("private notes")
    data = {"data": shutil.copy(slow["calibration"]["data"], mine)}
    quarry.write(slow | {"model": model, "calibration": slow["calibration"] | data})
    options = "--secrets", secrets, "--lease", 2, "--metrics", "0.0.0.0:9463"
    cluster.coordinator(*options, listen="0.0.0.0:7463", under=on_host(near, mine))

    quarry.under = on_host(near)

    def given(role):
        return {
            "QUARRY_HOME": str(tmp_path / role),
            "QUARRY_COORDINATOR": "10.77.0.1:7463",
            "QUARRY_CA": str(secrets / "ca.pem"),
            "QUARRY_TOKEN_FILE": str(secrets / f"{role}.token"),
        }

    def as_submitter(*words, status=0, **changes):
        process = quarry.start(
            *words, under=on_host(far, quarry.home), **given("submitter") | changes
        )
        assert process.wait(120) == status, process.log.read_text()
        return process.log.read_text()

    cluster.run = as_submitter("submit", quarry.recipe).split()[-1]
    for name in "ab":
        cluster.worker(
            "--save-every", 0.2, name=name, under=on_host(far, mine, quarry.home), **given("worker")
        )
    for seconds in (3, 0.5):
        cluster.until(lambda status: any(job["loss"] for job in status.get("running", [])))
        ip(f"-n {far} link set dev wire down")
        time.sleep(seconds)
        ip(f"-n {far} link set dev wire up")
    cluster.until(lambda status: status["state"] == "done")
    assert "fell silent" in cluster.log()
    as_submitter("fetch", cluster.run, "--out", quarry.out)
    assert digests(quarry.out / "auto_round") == slow_bytes

    hidden = [b"private notes", *(path.read_bytes() for path in secrets.glob("*.token"))]
    for path in [*quarry.home.rglob("*"), *quarry.out.rglob("*"), *tmp_path.glob("*.log")]:
        assert not path.is_file() or not any(own in path.read_bytes() for own in hidden), path

    quarry("certify", "10.77.0.1", "--out", tmp_path / "other")
    assert "needs TLS" in as_submitter("status", status=2, QUARRY_CA="")
    assert "another certificate" in as_submitter(
        "status", status=2, QUARRY_CA=str(tmp_path / "other/ca.pem")
    )
    assert "refused the token" in as_submitter("status", status=2, QUARRY_TOKEN_FILE="")
    assert "refused the token" in as_submitter("status", status=2, QUARRY_TOKEN="0" * 64)
    assert "takes a worker's" in as_submitter("worker", status=2)
    assert "takes the operator's" in as_submitter("gc", status=2)
    assert "--allow-path" in as_submitter(
        "submit", quarry.recipe, "--set", f"calibration.data={quarry.home}/token", status=2
    )

    header = "Authorization: Bearer " + (secrets / "monitor.token").read_text()
    scrape = (
        "curl",
        "-sf",
        "--noproxy",
        "*",
        "--cacert",
        secrets / "ca.pem",
        "-H",
        header,
        "https://10.77.0.1:9463/metrics",
    )
    assert b'quarry_workers{device="cpu"} 2' in subprocess.check_output([*on_host(far), *scrape])


def test_a_submitter_names_allowed_paths_and_uploads_others(cluster, quick, quick_bytes, tmp_path):
    quarry = cluster.quarry
    quarry("certify", "localhost")
    assert stat.S_IMODE((quarry.home / "secrets/key.pem").stat().st_mode) == 0o600
    assert "lock out" in quarry("certify", "localhost", status=2).stderr
    assert "without a port" in quarry("certify", "host:1", "--out", "other", status=2).stderr
    cluster.coordinator("--allow-path", quick["model"])
    cluster.worker()
    user = Quarry(tmp_path / "user")
    user.env["QUARRY_COORDINATOR"] = cluster.address
    user.env["QUARRY_TOKEN_FILE"] = str(quarry.home / "secrets/submitter.token")
    user.write(quick)
    submitted = user("submit", user.recipe, "--wait")
    assert (
        submitted.stderr.count("uploading") == 1
        and "uploading " + str(quick["calibration"]["data"]) in submitted.stderr
    )
    cluster.run = submitted.stdout.strip()
    assert cluster.finish() == quick_bytes
    user("resume", cluster.run, "--set", "eval.samples=3", "--wait")
    user("resume", cluster.run, "--wait")

    quarry("gc", "--keep", 0, "--grace", 0)
    assert not list((quarry.home / "uploads/blobs").iterdir())


def test_health_metrics_and_events(cluster, quick, tmp_path):
    quarry = cluster.quarry
    quarry("health", status=1)
    quarry("certify", "localhost")
    coordinator = cluster.coordinator("--metrics", "127.0.0.1:0", "--json")
    quarry("health")
    (tmp_path / "health.proto").write_text(HEALTH)
    check = (
        "grpcurl",
        "-plaintext",
        "-proto",
        "health.proto",
        cluster.address,
        "grpc.health.v1.Health/Check",
    )
    assert json.loads(subprocess.check_output(check, cwd=tmp_path)) == {"status": 1}
    url = f"http://{coordinator.log.read_text().split('metrics at ')[1].split()[0]}/metrics"

    def scrape(role="monitor"):
        token = (quarry.home / f"secrets/{role}.token").read_text() if role else ""
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        lines = (
            urllib.request.build_opener(urllib.request.ProxyHandler({}))
            .open(request)
            .read()
            .decode()
            .splitlines()
        )
        return {
            name: int(value) for name, value in (line.split() for line in lines if line[0] != "#")
        }

    for role, code in ((None, "401"), ("worker", "403")):
        with pytest.raises(urllib.error.HTTPError, match=code):
            scrape(role)
    cluster.submit(quick)
    total = cluster.until_waiting("none is connected")["jobs"]["total"]
    assert (
        sum(value for name, value in scrape().items() if name.startswith("quarry_jobs{")) == total
    )
    assert scrape()['quarry_jobs{state="ready",device="cpu"}'] > 0

    worker = cluster.worker("--idle-exit", 1, "--json")
    assert worker.wait(60) == 0
    wait_for(lambda: scrape()["quarry_runs"] == 0)
    assert scrape()["quarry_attempts_failed_total"] == 0 < scrape()["quarry_jobs_completed_total"]
    events = [
        json.loads(line) for line in coordinator.log.read_text().splitlines() if line[0] == "{"
    ]
    assert [event["message"] for event in events] == [
        line[21:] for line in cluster.log().splitlines()
    ]
    assert json.loads(worker.log.read_text().splitlines()[-1])["message"].endswith(
        "ended with result"
    )
