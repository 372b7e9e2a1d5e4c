"""What deploy/ ships, given to the real programs that read it."""

import base64
import contextlib
import copy
import json
import re
import shutil
import subprocess
import time

import pytest
import yaml
from harness import QUARRY, Quarry, digests, wait_for
from schedulers import Kubernetes, Slurm, is_listening, private_host

from bench.judge import ROOT

CHART = ROOT / "deploy/helm/quarry"
START_WORKERS = ROOT / "deploy/slurm/start-workers"

DEFAULTS = {"image": {"repository": "quarry"}}
WATCHES = {
    "nightly": (ROOT / "recipes/nightly.yaml").read_text(),
    "yearly": {"schedule": "0 0 1 1 *", "sources": [{"author": "a", "max_weights": "8B"}]},
}
EVERYTHING = {
    "image": {"repository": "quarry", "tag": "test", "pullSecrets": ["registry"]},
    "secret": "own",
    "hub": {"secret": "hub"},
    "watches": WATCHES,
    "s3": {"url": "s3://b/p", "endpoint": "http://127.0.0.1:1", "region": "r", "secret": "s3"},
    "service": {"type": "LoadBalancer", "port": 443, "annotations": {"a": "b"}},
    "coordinator": {
        "volume": {"storageClass": "fast"},
        "extraArgs": ["--lease", 30],
        "extraEnv": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
        "nodeSelector": {"disk": "ssd"},
    },
    "workers": {"extraArgs": ["--save-every=30"]},
    "pools": {
        "gpu": {"enabled": True},
        "large": {"drain": 90, "resources": {"limits": {"memory": "256Gi"}}},
    },
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": {"enabled": True, "prometheus": "http://prometheus:9090"},
}


def render(values, namespace="ns"):
    """The chart's objects, by kind and name."""
    words = ["helm", "template", "quarry", CHART, "--namespace", namespace, "--values=-"]
    result = subprocess.run(words, input=json.dumps(values), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


def pod_of(workload):
    """The pod that its controller would make. Pod Security is enforced on pods alone."""
    spec = copy.deepcopy(workload["spec"]["template"]["spec"])
    for claim in workload["spec"].get("volumeClaimTemplates", []):
        name = claim["metadata"]["name"]
        spec["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    metadata = {key: workload["metadata"][key] for key in ("name", "namespace")}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@pytest.fixture
def host():
    with private_host():
        yield


class TestApiServer:
    @pytest.fixture(scope="class")
    @classmethod
    def kubernetes(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("kubernetes")
        with private_host(), contextlib.closing(Kubernetes(folder)) as server:
            server.start()
            yield server

    def install(self, kubernetes, namespace, values):
        kubernetes.restricted_namespace(namespace)
        kubernetes.create(render(values, namespace).values(), "--dry-run=server")
        words = ["helm", "install", "quarry", CHART, "--namespace", namespace, "--values=-"]
        kubernetes(*words, stdin=json.dumps(values))
        workloads = kubernetes.get(namespace, "statefulsets,deployments")
        kubernetes.create(map(pod_of, workloads))
        return {workload["metadata"]["name"] for workload in workloads}

    def test_the_defaults_need_no_operator(self, kubernetes):
        names = self.install(kubernetes, "defaults", DEFAULTS)
        assert names == {"quarry-coordinator", "quarry-worker-cpu"}

    def test_everything_on(self, kubernetes):
        kubernetes.define("keda.sh", "v1alpha1", "ScaledObject")
        kubernetes.define("monitoring.coreos.com", "v1", "ServiceMonitor")
        names = self.install(kubernetes, "everything", EVERYTHING)
        scalers = kubernetes.get("everything", "scaledobjects")
        targets = {scaler["spec"]["scaleTargetRef"]["name"] for scaler in scalers}
        assert len(targets) == 3 and targets == names - {"quarry-coordinator"}

    def test_broken_manifests_are_rejected(self, kubernetes):
        kubernetes.restricted_namespace("ns")
        worker = render(DEFAULTS)["Deployment", "quarry-worker-cpu"]
        pod = pod_of(worker)
        kubernetes.create([worker, pod], "--dry-run=server")

        pod["spec"]["securityContext"]["runAsUser"] = 0
        assert "violates PodSecurity" in kubernetes.create([pod], status=1).stderr
        worker["spec"]["replica"] = 1
        assert "unknown field" in kubernetes.create([worker], status=1).stderr


def test_pools_scale_on_the_jobs_that_they_take():
    def query(values, pool):
        (trigger,) = render(values)["ScaledObject", f"quarry-worker-{pool}"]["spec"]["triggers"]
        return trigger["metadata"]["query"]

    assert 'device="cpu"' in query(EVERYTHING, "cpu")
    assert 'device="gpu"' in query(EVERYTHING, "gpu")
    assert "device" not in query(EVERYTHING | {"pools": {}}, "cpu")


def test_workers_have_time_to_drain_and_only_their_own_secrets():
    workers = [item for (kind, _), item in render(EVERYTHING).items() if kind == "Deployment"]
    assert len(workers) == 3
    for spec in (pod_of(worker)["spec"] for worker in workers):
        drain = re.search(r"--drain=(\d+)", str(spec))[1]
        assert spec["terminationGracePeriodSeconds"] > int(drain)
        (secret,) = [volume["secret"] for volume in spec["volumes"] if "secret" in volume]
        assert {item["key"] for item in secret["items"]} == {"ca.pem", "worker.token"}
        assert "HF_TOKEN" not in str(spec)


class Pod(Quarry):
    """Runs a pod's command as a plain process, with its volumes as folders."""

    def __init__(self, folder, workload, secrets):
        super().__init__(folder)
        spec = pod_of(workload)["spec"]
        text = json.dumps(spec["containers"][0]).replace("quarry-coordinator.ns.svc", "localhost")
        self.container = json.loads(re.sub("/(var/lib|etc)/quarry", f"{folder}\\g<0>", text))
        self.env |= {item["name"]: item["value"] for item in self.container["env"]}
        (folder / "var/lib/quarry").mkdir(parents=True)
        (folder / "etc/quarry/secrets").mkdir(parents=True)
        (secret,) = [own["secret"] for own in spec["volumes"] if own["name"] == "secrets"]
        for name in [item["key"] for item in secret.get("items", [])] or secrets.iterdir():
            path = folder / "etc/quarry/secrets" / (secrets / name).name
            shutil.copy(secrets / name, path).chmod(secret["defaultMode"])


def connect(quarry, secrets, role):
    return quarry.env | {
        "QUARRY_COORDINATOR": "localhost:7463",
        "QUARRY_CA": str(secrets / "ca.pem"),
        "QUARRY_TOKEN_FILE": str(secrets / f"{role}.token"),
    }


def test_the_pods_commands_run_a_recipe(host, quarry, recipe, tmp_path):
    secrets = tmp_path / "secrets"
    quarry("certify", "quarry-coordinator.ns.svc", "localhost", "--out", secrets)
    objects = render(DEFAULTS | {"workers": {"threads": 1}, "watches": WATCHES})
    coordinator = Pod(tmp_path / "c", objects["StatefulSet", "quarry-coordinator"], secrets)
    (mounted := coordinator.folder / "etc/quarry/watches").mkdir()
    for name, content in objects["Secret", "quarry-watches"]["data"].items():
        (mounted / name).write_bytes(base64.b64decode(content))
    # Its watches may come due, and must then ask nobody.
    coordinator.env |= {"HF_HUB_OFFLINE": "1"}
    worker = Pod(tmp_path / "w", objects["Deployment", "quarry-worker-cpu"], secrets)
    probe = coordinator.container["livenessProbe"]["exec"]["command"][1:]

    coordinator(*probe, status=1)
    quarry.started += [pod.start(*pod.container["args"]) for pod in (worker, coordinator)]
    for port in coordinator.container["ports"]:
        wait_for(lambda port=port: is_listening(port["containerPort"]), 30)
    quarry.env = connect(quarry, secrets, "submitter")
    quarry.write(recipe)
    quarry("submit", quarry.recipe, "--wait", timeout=120)
    coordinator(*probe)
    assert [own["name"] for own in json.loads(quarry("watch", "list", "--json").stdout)] == [
        *WATCHES
    ]

    for process in quarry.started:
        process.terminate()
        assert process.wait(30) == 0


def test_systemd_accepts_the_units(tmp_path):
    for unit in (ROOT / "deploy/systemd").iterdir():
        # It checks that the program exists.
        text = unit.read_text().replace("/opt/quarry/bin/quarry", "/bin/true")
        (tmp_path / unit.name).write_text(text)
    words = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    result = subprocess.run(words, capture_output=True, text=True)
    # A key that it does not know is only a warning.
    assert result.returncode == 0 and "quarry" not in result.stderr, result.stderr


@pytest.fixture
def slurm(host, quarry, tmp_path):
    """Its jobs have a worker's token, and a state folder apart from the coordinator's."""
    (tmp_path / "scratch").mkdir()
    env = connect(quarry, tmp_path / "secrets", "worker") | {
        "QUARRY_HOME": str(tmp_path / "node"),
        "QUARRY_PROGRAM": str(QUARRY),
        "QUARRY_SCRATCH": str(tmp_path / "scratch"),
    }
    with contextlib.closing(Slurm(tmp_path / "slurm", env)) as cluster:
        cluster.start()
        yield cluster


def poll(condition):
    """Like wait_for, for a condition that starts a process."""
    return wait_for(lambda: condition() or time.sleep(0.05))


def test_slurm_runs_a_recipe_through_cancellation_and_requeues(slurm, quarry, recipe, tmp_path):
    recipe["quantize"]["iterations"] = 400
    quarry.write(recipe)
    secrets = tmp_path / "secrets"
    quarry("certify", "localhost", "--out", secrets)
    slurm(START_WORKERS, 1, status=1)  # There is no coordinator yet.
    quarry.start("coordinator", "--listen", "0.0.0.0:7463", "--secrets", secrets)
    wait_for(lambda: is_listening(7463))
    quarry.env = connect(quarry, secrets, "submitter")
    run = quarry("submit", quarry.recipe).stdout.strip()

    def status():
        return json.loads(quarry("status", run, "--json").stdout)

    def start_worker():
        words = [1, "--cpus-per-task=1", "--mem=4G", "--", "--idle-exit", 2]
        return slurm(START_WORKERS, *words).stdout.strip() + "_1"

    def is_early_in_tuning():
        state = status()
        assert state["state"] == "running"
        return any(job["loss"] and job["fraction"] < 0.5 for job in state.get("running", []))

    def hand_backs():
        return quarry("logs", run).stdout.count("handed back by a worker that is stopping")

    def interrupt(*words):
        before = hand_backs()
        poll(is_early_in_tuning)
        slurm(*words)
        poll(lambda: hand_backs() > before)

    cancelled = start_worker()
    interrupt("scancel", cancelled)
    requeued = start_worker()
    interrupt("scontrol", "requeue", requeued)  # As preemption does.
    interrupt("scancel", "--batch", "--signal=USR1", requeued)  # As the time limit does.

    poll(lambda: not slurm("squeue", "--noheader").stdout)
    assert slurm.job(cancelled)["JobState"] == "CANCELLED"
    job = slurm.job(requeued)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "2")
    assert not list((tmp_path / "scratch").iterdir())

    quarry("fetch", run, "--out", quarry.out)
    local = Quarry(tmp_path / "local")
    local.write(recipe)
    local.run("--threads", 1)
    assert digests(quarry.out / "auto_round") == digests(local.out / "auto_round")


def test_slurm_starts_a_worker_for_each_gpu(slurm):
    slurm.env["QUARRY_PROGRAM"] = "echo"
    words = [1, "--gres=gpu:2", "--cpus-per-task=4", "--mem-per-cpu=1G", "--", "--idle-exit=9"]
    job = slurm(START_WORKERS, *words).stdout.strip() + "_1"
    poll(lambda: slurm.job(job)["JobState"] == "COMPLETED")
    lines = (slurm.folder / f"slurm-{job}.out").read_text().splitlines()
    assert sorted(re.sub(r"--cache \S+ ", "", line) for line in lines) == [
        f"worker --device cuda:{gpu} --idle-exit=9 --threads 2 --memory 2048MiB" for gpu in (0, 1)
    ]
