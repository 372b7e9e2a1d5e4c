"""Data files, and the tokens that a run made of them."""

import json
import subprocess

import pyarrow
import pyarrow.parquet
from harness import PROBE
from safetensors.numpy import load


def write_rows(path, rows, **options):
    """As Parquet, JSONL or a JSON array, and compressed, as the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)
        return path
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    with pyarrow.output_stream(path) as file:
        file.write((json.dumps(rows, indent=1) if path.suffix == ".json" else lines).encode())
    return path


def stored_windows(quarry):
    """Every set of windows in the store, as lists."""
    found = []
    for path in quarry.home.rglob("*"):
        if path.is_file() and len(path.name) == 64:
            with path.open("rb") as file:
                if file.read(200).find(b'"tokens":{') > 0:
                    found.append(load(path.read_bytes())["tokens"].tolist())
    return found


def windows(ids, samples, tokens, first=0):
    assert len(ids) >= (first + samples) * tokens
    return [ids[i * tokens : (i + 1) * tokens] for i in range(first, first + samples)]


def probe(command, cases, folder):
    (folder / "cases.json").write_text(json.dumps(cases))
    return json.loads(subprocess.check_output([PROBE, command, folder / "cases.json"]))
