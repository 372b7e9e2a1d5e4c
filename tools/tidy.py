"""Runs clang-tidy on a finished build, skipping files whose inputs have passed before."""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def project_digest(build: Path, name: str) -> str:
    """Headers outside the checkout are pinned by the toolchain, which the command names."""
    path = Path(os.path.normpath(build / name))
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_relative_to(ROOT) else ""


def fingerprint(build: Path, entry: dict[str, str]) -> str:
    target = os.path.relpath(build / entry["output"], build)
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps", target], text=True)
    inputs = [line.strip() for line in listing.splitlines() if line.startswith(" ")]
    if not inputs:
        raise SystemExit(f"{entry['file']} has not been built")
    digests = {project_digest(build, name) for name in [*inputs, str(ROOT / ".clang-tidy")]}
    command = entry["command"].replace(str(ROOT), "")
    return hashlib.sha256(" ".join([command, *sorted(digests)]).encode()).hexdigest()


def precompile(entry: dict[str, str]) -> None:
    """Clang cannot read GCC's precompiled header, and takes one of its own from beside it."""
    compiler, *words = shlex.split(entry["command"])
    header = words[words.index("-include") + 1]
    flags = words[: words.index("-include")]
    target = Path(compiler).name.removesuffix("-g++")
    command = ["clang", "--driver-mode=g++", f"--target={target}", "-fpch-instantiate-templates"]
    subprocess.run([*command, *flags, "-w", "-c", header, "-o", f"{header}.pch"], check=True)


def passes(build: Path, entry: dict[str, str], stamp: Path) -> bool:
    flags = ["--extra-arg=-w", "--removed-arg=-fno-extern-tls-init"]  # Only GCC has that one.
    command = ["clang-tidy", "--quiet", "-p", str(build), *flags, entry["file"]]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, file=sys.stderr)
        return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("only", type=Path, nargs="*", default=[ROOT], help="files or folders")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    everything = json.loads((args.build / "compile_commands.json").read_text())
    entries = [
        entry
        for entry in everything
        if not Path(entry["file"]).is_relative_to(args.build)
        and any(Path(entry["file"]).is_relative_to(path.resolve()) for path in args.only)
    ]
    stamps = [args.cache / fingerprint(args.build, entry) for entry in entries]
    left = [pair for pair in zip(entries, stamps, strict=True) if not pair[1].exists()]
    headers = [
        entry
        for entry in everything
        if entry["file"].endswith("cmake_pch.hxx.cxx")
        and any(entry["file"].removesuffix(".cxx") in own["command"] for own, _ in left)
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(precompile, headers))
        failed = list(pool.map(lambda pair: passes(args.build, *pair), left)).count(False)
    print(f"clang-tidy: {len(entries) - failed} of {len(entries)} files clean")
    return 0 if entries and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
