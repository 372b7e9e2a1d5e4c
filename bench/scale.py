"""Measures a real coordinator under many workers that do empty jobs, and its streaming of blobs."""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parent.parent / "build"


def load(*words: object) -> Any:
    return json.loads(subprocess.check_output([BUILD / "bench/load", *map(str, words)]))


@contextlib.contextmanager
def coordinator() -> Iterator[float]:
    """Gives the time until it answered. In the end it is killed, as a crash would."""
    start = time.monotonic()
    quarry = BUILD / "bin/quarry"
    with subprocess.Popen(
        [quarry, "coordinator", "--listen=127.0.0.1:0"], stderr=subprocess.PIPE
    ) as own:
        try:
            assert own.stderr is not None and b"listening" in own.stderr.readline()
            subprocess.check_call([quarry, "health"])
            yield time.monotonic() - start
            status = Path(f"/proc/{own.pid}/status").read_text()
            peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
            print(f"  the coordinator's peak: {peak / 1e6:.0f} MB")
        finally:
            own.kill()


def work(workers: int, job_seconds: float, jobs: int) -> None:
    done = load("work", workers, job_seconds, jobs)
    print(
        f"  {done['jobs']} jobs of {job_seconds} s in {done['seconds']:.2f} s:"
        f" {done['jobs'] / done['seconds']:.0f} a second; claims take"
        f" {1e3 * done['median_claim']:.1f} ms,"
        f" and {1e3 * done['p99_claim']:.1f} ms at the 99th percentile",
        flush=True,
    )


@contextlib.contextmanager
def fresh_home() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["QUARRY_HOME"] = f"{folder}/home"
        os.sync()
        yield Path(folder)


def stream(megabytes: int) -> None:
    with fresh_home() as folder, coordinator():
        with (folder / "file").open("wb") as file:
            file.writelines([os.urandom(10**6)] * megabytes)
        os.sync()
        rates = load("stream", folder / "file")
        print(
            f"  {rates['up'] / 1e6:.0f} MB/s up, hashed and synced;"
            f" {rates['down'] / 1e6:.0f} MB/s down, hashed"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench scale", description=__doc__)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--megabytes", type=int, default=2000, help="of the blob")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])

    for jobs in (args.jobs // 10, args.jobs) * args.repeats:
        print(f"{args.workers} workers, flat out, on {jobs} jobs")
        with fresh_home():
            start = time.monotonic()
            load("queue", jobs)
            with coordinator():
                work(args.workers, 0, jobs)
                print(f"  {time.monotonic() - start:.2f} s with queueing, starting and connecting")
    print(f"Below saturation, with {args.jobs} jobs queued, and then a crash at half way")
    with fresh_home():
        load("queue", args.jobs)
        with coordinator():
            work(args.workers, 1, 10 * args.workers)
            work(args.workers, 0, args.jobs // 2 - 10 * args.workers)
        with coordinator() as seconds:
            print(f"  serving again after {seconds:.2f} s")
    print(f"A blob of {args.megabytes} MB")
    for _ in range(args.repeats):
        stream(args.megabytes)


if __name__ == "__main__":
    main()
