"""Runs the real programs, each test in a state folder of its own."""

import contextlib
import hashlib
import json
import os
import subprocess
import time

import psutil
import yaml

from bench.judge import ROOT

QUARRY = ROOT / os.environ.get("QUARRY_TEST_PROGRAM", "build/bin/quarry")
PROBE = ROOT / "build/tests/probe"
HUB_PROBE = ROOT / "build/tests/hub_probe"
LLAMA_PROBE = ROOT / "build/tests/llama_probe"


def wait_for(condition, seconds=120, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(pause)
    return value


def digests(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    assert files
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_mount(options, folder):
    """Goes before a command that alone is to see `mount OPTIONS FOLDER`, where $0 is the folder."""
    script = f'mount {options} "$0" && exec "$@"'
    return "unshare", "--mount", "--map-root-user", "sh", "-c", script, folder


def hiding(folder):
    return with_mount("-t tmpfs none", folder)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Quarry:
    def __init__(self, folder):
        self.folder = folder
        self.program = QUARRY
        self.under = ()
        self.home = folder / "home"
        self.out = folder / "out"
        self.recipe = folder / "recipe.yaml"
        self.started = []
        folder.mkdir(exist_ok=True)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("QUARRY_")}
        self.env["QUARRY_HOME"] = str(self.home)
        if "QUARRY_TEST_DEVICE" not in os.environ:
            self.env["CUDA_VISIBLE_DEVICES"] = ""

    def write(self, recipe):
        self.recipe.write_text(yaml.safe_dump(json.loads(json.dumps(recipe, default=str))))

    def command(self, words, under):
        """Tests run side by side, where a second thread or worker would only wait for a core."""
        words = list(map(str, words))
        if words[0] in ("run", "eval", "compare"):
            given = " ".join(words)
            words[1:1] = ["--threads=1"] * ("--threads" not in given)
            if words[0] == "run" and "--workers" not in given and "--device" not in given:
                words.insert(1, "--workers=1")
        return [*map(str, under), self.program, *words]

    def __call__(self, *words, status=0, timeout=300):
        command = self.command(words, self.under)
        result = subprocess.run(
            command, env=self.env, cwd=self.folder, capture_output=True, text=True, timeout=timeout
        )
        assert status in (None, result.returncode), result.stderr
        return result

    def start(self, *words, under=(), **variables):
        """In the background, under a command if one is given. Its output is in the file `.log`."""
        log = self.folder / f"process-{len(self.started)}.log"
        with log.open("w") as output:
            command = self.command(words, under)
            process = psutil.Popen(
                command, env=self.env | variables, cwd=self.folder, stdout=output, stderr=output
            )
        process.log = log
        self.started.append(process)
        return process

    def run(self, *words, **options):
        """Returns the report, with the labels of the executed jobs under "done"."""
        result = self("run", self.recipe, "--out", self.out, *words, **options)
        report = json.loads((self.out / "report.json").read_text())
        return report | {"done": finished_jobs(result.stderr), "log": result.stderr}

    def plan(self, *words):
        return json.loads(self("plan", self.recipe, "--json", *words).stdout)

    def refusal(self, *words, command="run"):
        """The one message of a command that must end with status 2 before any tuning."""
        stderr = self(command, self.recipe, *words, status=2).stderr
        assert "tune block" not in stderr
        (message,) = [line for line in stderr.splitlines() if line.startswith("quarry: ")]
        return message

    def stop_all(self):
        for process in self.started:
            if process.poll() is None:
                process.kill()
                process.wait()


def finished_jobs(log):
    return [line[21:].split(": ")[0] for line in log.splitlines() if ": done in " in line]
