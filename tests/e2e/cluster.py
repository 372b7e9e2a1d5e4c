"""A coordinator and workers as real processes, which are started again when they die."""

import json

from harness import Quarry, digests, wait_for


def reference(recipe, folder):
    """The bytes of an undisturbed run."""
    quarry = Quarry(folder)
    quarry.write(recipe)
    quarry.run("--threads", 1)
    return digests(quarry.out / "auto_round")


class Cluster:
    def __init__(self, quarry):
        self.quarry = quarry
        self.members = {}
        self.starters = {}

    def add(self, name, *words, **options):
        self.starters[name] = lambda: self.quarry.start(*words, **options)
        self.members[name] = self.starters[name]()
        return self.members[name]

    def coordinator(self, *words, listen="127.0.0.1:0", **options):
        process = self.add("coordinator", "coordinator", "--listen", listen, *words, **options)
        wait_for(lambda: "listening" in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        self.address = process.log.read_text().split("listening on ")[1].split()[0]
        return process

    def worker(self, *words, name="worker", **options):
        own = "--threads", 1, "--cache", self.quarry.folder / f"cache-{name}"
        return self.add(name, "worker", *own, *words, **options)

    def revive(self):
        for name, process in self.members.items():
            if process.poll() is not None:
                self.members[name] = self.starters[name]()

    def submit(self, recipe, *words):
        self.quarry.write(recipe)
        self.run = self.quarry("submit", self.quarry.recipe, *words).stdout.strip()
        return self.run

    def status(self):
        """Empty while the coordinator is away."""
        result = self.quarry("status", self.run, "--json", status=None)
        return json.loads(result.stdout) if result.returncode == 0 else {}

    def until(self, holds, pause=0.15):
        def look():
            self.revive()
            status = self.status()
            assert status.get("state") != "failed" or holds(status), status["error"]
            return status if status and holds(status) else None

        return wait_for(look, pause=pause)

    def until_waiting(self, words):
        return self.until(lambda status: any(words in why for why in status.get("waiting", [])))

    def log(self):
        return self.quarry("logs", self.run).stdout

    def finish(self):
        """The bytes of the run's output."""
        self.until(lambda status: status["state"] == "done", pause=0.5)
        self.quarry("fetch", self.run, "--out", self.quarry.out)
        return digests(self.quarry.out / "auto_round")
