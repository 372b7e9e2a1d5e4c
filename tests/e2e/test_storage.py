"""Where a cluster keeps its results: S3, limits, collection and backups."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading

import psutil
import pytest
from cluster import reference
from harness import finished_jobs, wait_for
from models import make_model

SECRET = "a-secret-of-this-test"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        bound = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in bound]


class Relay:
    """Passes connections on to a port, unless it is cut."""

    def __init__(self, port):
        self.target = "127.0.0.1", port
        self.server = socket.create_server(("127.0.0.1", 0))
        self.port = self.server.getsockname()[1]
        self.is_cut = False
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with contextlib.suppress(OSError):
            while near := self.server.accept()[0]:
                far = socket.create_connection(self.target)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 20)) and not self.is_cut:
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    """The port of an S3 server that has the bucket "bucket"."""
    folder = tmp_path_factory.mktemp("seaweed")
    keys = {"accessKey": "key", "secretKey": SECRET}
    identity = {
        "name": "test",
        "credentials": [keys],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        "weed",
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
    ]
    command += [
        "-master.volumeSizeLimitMB=256",
        "-volume.max=20",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    with (folder / "log").open("w") as log:
        server = psutil.Popen(
            command + [f"-{name}={port}" for name, port in ports.items()],
            cwd=folder,
            stdout=log,
            stderr=log,
        )

    def make_bucket():
        assert server.poll() is None, (folder / "log").read_text()[-2000:]
        signing = "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"key:{SECRET}"
        url = f"http://127.0.0.1:{ports['s3.port']}/bucket"
        return (
            subprocess.run(["curl", "-sf", "--noproxy", "*", "-X", "PUT", *signing, url]).returncode
            == 0
        )

    try:
        wait_for(make_bucket, pause=0.3)
        yield ports["s3.port"]
    finally:
        server.kill()


@pytest.fixture
def relay(seaweed, quarry):
    relay = Relay(seaweed)
    quarry.env = {key: value for key, value in quarry.env.items() if not key.startswith("AWS_")} | {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    yield relay
    relay.server.close()


def stored(folder):
    return sum(
        path.stat().st_size for path in folder.rglob("*") if path.parent.name in ("blobs", "files")
    )


def test_a_run_on_s3_waits_out_an_outage(cluster, relay, slow, slow_bytes):
    cluster.coordinator("--store", "s3://bucket/runs")
    cluster.submit(slow)
    cluster.worker()
    cluster.until(lambda status: status["jobs"]["executed"] > 3)
    relay.is_cut = True
    cluster.until_waiting("the store s3://bucket/runs")
    relay.is_cut = False
    assert cluster.finish() == slow_bytes
    assert "will be retried" not in cluster.log()
    quarry = cluster.quarry
    assert stored(quarry.home) == 0
    files = [path for path in quarry.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]

    assert json.loads(quarry("gc", "--keep", 0, "--grace", 0, "--json").stdout)["kept_bytes"] == 0
    wait_for(
        lambda: json.loads(quarry("gc", "--grace", 0, "--json").stdout)["freed_bytes"] == 0,
        pause=0.5,
    )
    assert (
        "missing or damaged"
        in quarry("fetch", cluster.run, "--out", quarry.folder / "more", status=1).stderr
    )


def test_a_large_blob_goes_to_s3_in_parts(cluster, relay):
    folder = cluster.quarry.folder
    model = make_model(folder / "model", vocab_size=100_000, num_hidden_layers=1)
    recipe = {"model": model, "quantize": {"method": "rtn"}, "eval": False}
    cluster.coordinator("--store", "s3://bucket")
    cluster.submit(recipe)
    cluster.worker()
    assert cluster.finish() == reference(recipe, folder / "local")
    assert (cluster.quarry.out / "auto_round/model.safetensors").stat().st_size > 32 << 20


def test_a_wrong_bucket_or_key_is_named(quarry, relay):
    words = "coordinator", "--listen", "127.0.0.1:0", "--store"
    assert "'nonesuch' is missing" in quarry(*words, "s3://nonesuch", status=2).stderr
    quarry.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
    assert "HTTP 403" in quarry(*words, "s3://bucket", status=2).stderr


def test_the_store_and_the_cache_keep_their_limits(cluster, quick, quick_bytes):
    quarry = cluster.quarry
    cluster.coordinator("--store-limit", "6MB")
    cluster.worker("--cache-limit", "500KB")
    for seed in (1, 2, 3, 0):
        cluster.submit(quick | {"seed": seed})
        cluster.until(lambda status: status["state"] == "done")
    assert cluster.finish() == quick_bytes
    assert 0 < stored(quarry.home / "store") <= 6e6
    assert 0 < stored(quarry.folder / "cache-worker") <= 500e3
    refusal = quarry("submit", quarry.recipe, "--set", "calibration.samples=200", status=2)
    assert "raise --store-limit" in refusal.stderr


def test_collection_beside_a_run_and_without_a_coordinator(cluster, slow, slow_bytes):
    quarry = cluster.quarry
    coordinator = cluster.coordinator()
    cluster.submit(slow)
    cluster.worker("--save-every", 0.1)
    cluster.until(lambda status: quarry("gc", "--keep", 0) and status["jobs"]["executed"] > 9)
    assert cluster.finish() == slow_bytes
    done = finished_jobs(cluster.log())
    assert len(done) == len(set(done))

    coordinator.terminate()
    assert coordinator.wait(30) == 0
    before = stored(quarry.home)
    for age, name in ((0, "1"), (7200, "2")):
        stray = quarry.home / "store/blobs" / (64 * name)
        stray.write_text("stray")
        os.utime(stray, (0, stray.stat().st_mtime - age))
    assert json.loads(quarry("gc", "--json").stdout) == {"freed_bytes": 5, "kept_bytes": before}
    quarry("gc", "--keep", 0, "--grace", 0)
    assert stored(quarry.home) == 0


def test_a_local_run_does_not_forget_what_is_in_a_clusters_store(cluster, quick, quick_bytes):
    quarry = cluster.quarry
    coordinator = cluster.coordinator("--store", quarry.folder / "shared")
    cluster.worker()
    cluster.submit(quick)
    cluster.until(lambda status: status["state"] == "done")
    coordinator.terminate()
    assert coordinator.wait(30) == 0
    assert f"--store {quarry.folder / 'shared'}" in quarry.refusal()
    assert cluster.finish() == quick_bytes


def test_a_backup_restores_a_run_under_way(cluster, slow, slow_bytes):
    quarry = cluster.quarry
    coordinator = cluster.coordinator("--lease", 1)
    cluster.submit(slow)
    cluster.worker()
    cluster.until(lambda _: "tune block 0 of auto_round: done" in cluster.log())
    quarry("backup", "ledger.backup")
    # What the backup refers to is partly freed by now.
    cluster.until(lambda _: "tune block 1 of auto_round: done" in cluster.log())
    coordinator.kill()
    coordinator.wait()
    assert "has runs already" in quarry("restore", "ledger.backup", status=2).stderr
    shutil.rmtree(quarry.home / "ledger")
    assert "no file that" in quarry("restore", quarry.recipe, status=2).stderr
    quarry("restore", "ledger.backup")
    assert cluster.finish() == slow_bytes
    assert finished_jobs(cluster.log()).count("tune block 0 of auto_round") == 1
