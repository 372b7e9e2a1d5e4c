"""Times one and two one-thread workers, then simulates a cluster with the first run's job times."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from bench import inputs
from bench.judge import ROOT
from bench.measure import measure_quarry


def store_rate(folder: Path) -> float:
    """Bytes a second to or from the disk, whichever is slower."""
    chunk, count = os.urandom(1 << 23), 32
    with (folder / "probe").open("w+b", buffering=0) as file:
        start = time.monotonic()
        for _ in range(count):
            file.write(chunk)
        os.fsync(file.fileno())
        writing = time.monotonic() - start
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        start = time.monotonic()
        while file.read(len(chunk)):
            pass
        return len(chunk) * count / max(writing, time.monotonic() - start)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench workers", description=__doc__)
    parser.add_argument("--blocks", type=int, default=4, help="in the timed runs")
    parser.add_argument("--bits", type=int, default=4)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        inputs.write_model(work / "model", "smollm2", args.blocks)
        inputs.write_calibration(work / "calibration.jsonl", 128, 512)
        recipe = {
            "model": work / "model",
            "quantize": {"scheme": f"W{args.bits}A16"},
            "calibration": {"data": work / "calibration.jsonl", "tokens": 512},
            "eval": False,
        }
        one, two = (
            measure_quarry(recipe, work / str(n), [f"--workers={n}", "--threads=1"]).seconds
            for n in (1, 2)
        )
        print(f"1 worker {one:.1f} s, 2 workers {two:.1f} s: {one / two:.2f}x", flush=True)

        inputs.write_model(work / "deep", "smollm2", 64)
        (work / "deep.yaml").write_text(json.dumps(recipe | {"model": work / "deep"}, default=str))
        files = [work / "1/recipe.yaml", work / "1/log", work / "deep.yaml"]
        for link, rate in {"this disk": store_rate(work), "1 Gbit/s": 125e6}.items():
            print(f"64 blocks, simulated, store at {rate / 1e6:.0f} MB/s ({link}):", flush=True)
            subprocess.run([ROOT / "build/bench/simulate", *files, str(rate)], check=True)


if __name__ == "__main__":
    main()
