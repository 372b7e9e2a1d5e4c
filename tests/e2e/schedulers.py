"""A real Kubernetes API server and a real one-node Slurm.

Both use fixed ports, so they belong inside `private_host`.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess

import psutil
import yaml
from harness import wait_for


@contextlib.contextmanager
def private_host():
    """Gives this thread, and what it starts, a host called localhost with only loopback."""
    with open("/proc/thread-self/ns/net") as network, open("/proc/thread-self/ns/uts") as name:
        os.unshare(os.CLONE_NEWNET | os.CLONE_NEWUTS)
        try:
            socket.sethostname("localhost")
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # With AI_ADDRCONFIG, as in Slurm, nothing resolves while 127.0.0.1 is the only address.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            os.setns(network, os.CLONE_NEWNET)
            os.setns(name, os.CLONE_NEWUTS)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Servers:
    """Servers with a folder and an environment in common. Calling it runs one of their clients."""

    def __init__(self, folder, env):
        self.folder = folder
        self.env = env
        self.started = []

    def __call__(self, *words, stdin=None, status=0):
        result = subprocess.run(
            list(map(str, words)),
            env=self.env,
            cwd=self.folder,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert status is None or result.returncode == status, result.stderr
        return result

    def serve(self, *words, ready):
        log = self.folder / f"{words[0]}.log"
        with log.open("w") as output:
            server = psutil.Popen(
                words, env=self.env, cwd=self.folder, stdout=output, stderr=output
            )
        self.started.append(server)
        wait_for(lambda: server.poll() is not None or ready(), 60)
        assert server.poll() is None, log.read_text()

    def close(self):
        for server in reversed(self.started):
            if server.poll() is None:
                server.kill()
                server.wait()


class Kubernetes(Servers):
    """The API server alone: it validates and admits objects, and nothing runs them."""

    def __init__(self, folder):
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": f"{folder}/config"}
        super().__init__(folder, env)

    def start(self):
        token = secrets.token_hex(16)
        (self.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "config").write_text(yaml.safe_dump(config))
        self("openssl", "genrsa", "-out", "accounts.key", 2048)
        self.serve(
            "etcd",
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
            "--listen-peer-urls=http://127.0.0.1:2380",
            ready=lambda: is_listening(2379),
        )
        self.serve(
            "kube-apiserver",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--etcd-servers=http://127.0.0.1:2379",
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--service-account-issuer=https://localhost",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.0.0.0/24",
            ready=lambda: is_listening(6443) and self.is_ready(),
        )

    def is_ready(self):
        return self("kubectl", "get", "--raw=/readyz", status=None).returncode == 0

    def create(self, objects, *words, status=0):
        words = ["kubectl", "create", "--validate=strict", "--filename=-", *words]
        return self(*words, stdin=yaml.safe_dump_all(objects), status=status)

    def get(self, namespace, kinds):
        listing = self("kubectl", "get", kinds, "--namespace", namespace, "--output=json")
        return json.loads(listing.stdout)["items"]

    def restricted_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        account = {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}}
        self.create([item | {"apiVersion": "v1"} for item in (namespace, account)])
        return name

    def define(self, group, version, kind):
        """A stand-in for an operator's resource, which takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        self.create([definition])
        self("kubectl", "wait", "--for=condition=established", f"crd/{plural}.{group}")


SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
# A requeued job waits for its credential to expire.
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdLogFile={folder}/steps.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
"""


class Slurm(Servers):
    """One node, with four CPUs and two GPUs that exist only in its configuration."""

    def __init__(self, folder, env):
        env = {k: v for k, v in env.items() if not k.startswith(("SLURM_", "SBATCH_"))}
        super().__init__(folder, env | {"SLURM_CONF": f"{folder}/slurm.conf"})

    def start(self):
        for name in ("state", "spool"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "slurm.conf").write_text(SLURM_CONF.format(folder=self.folder))
        (self.folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero\n")
        self("mungekey", "--keyfile=munge.key")
        self.serve(
            "munged",
            "--foreground",
            "--force",  # Other users cannot reach a test's folder, and need not.
            f"--socket={self.folder}/munge",
            "--key-file=munge.key",
            "--pid-file=munged.pid",
            "--seed-file=munged.seed",
            ready=(self.folder / "munge").exists,
        )
        self.serve("slurmctld", "-D", ready=lambda: is_listening(6817))
        self.serve("slurmd", "-D", ready=lambda: self("sinfo", "-ho%t").stdout.strip() == "idle")

    def job(self, name):
        """The fields of `scontrol show job`."""
        words = self("scontrol", "show", "job", name).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def close(self):
        # Steps detach from slurmd, and would outlive it.
        if len(self.started) == 3:
            self("scancel", "--partition=main", "--full", "--signal=KILL", status=None)
            wait_for(lambda: not list(self.folder.glob("spool/localhost_*")), 60)
        super().close()
