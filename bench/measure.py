"""Runs a tool as a whole process, for its time and peak memory."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.judge import ROOT


@dataclass
class Cost:
    seconds: float
    peak_bytes: int


def summed_pss(process: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_full_info().pss
    return total


def measure(
    command: Sequence[str | Path],
    log: Path,
    until: Callable[[], bool] | None = None,
    /,
    **variables: str,
) -> Cost:
    """To its end, or until it has done what `until` looks for."""
    peak = 0
    start = time.monotonic()
    with log.open("w") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables)
        while child.returncode is None:
            peak = max(peak, summed_pss(psutil.Process(child.pid)))
            if until and until():
                cost = Cost(time.monotonic() - start, peak)
                child.terminate()
                child.wait()
                return cost
            # Reading PSS walks page tables, so long runs are sampled only once a second.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(
                    timeout=min(0.05 if until else 1, 0.02 + (time.monotonic() - start) / 20)
                )
    if child.returncode != 0:
        raise SystemExit(f"{command} failed:\n{log.read_text()[-2000:]}")
    return Cost(time.monotonic() - start, peak)


def measure_quarry(recipe: dict[str, Any], out: Path, options: Sequence[str]) -> Cost:
    """From an empty state folder. Leaves recipe.yaml and log in `out`, beside the outputs."""
    out.mkdir()
    (out / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    command = [str(ROOT / "build/bin/quarry"), "run", str(out / "recipe.yaml"), f"--out={out}"]
    with tempfile.TemporaryDirectory(dir=out.parent) as home:
        return measure([*command, *options], out / "log", QUARRY_HOME=home)
