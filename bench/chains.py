"""Measures what a short chain costs in KL, on a whole model, with Quarry's own eval."""

import argparse
import json
import os
import tempfile
from pathlib import Path

from bench import judge
from bench.measure import measure_quarry


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench chains", description=__doc__)
    add = parser.add_argument
    add("--model", default=judge.SMOLLM2)
    add("--bits", nargs="+", type=int, default=[4, 3, 2])
    add("--chains", nargs="+", default=["all", "4", "2", "1"])
    add("--samples", type=int, default=32)
    add("--windows", type=int, default=8, help="of 512 held-out tokens")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="for the recipe")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for split in ("valid", "test"):
            (work / f"{split}.txt").write_text(judge.wikitext(split))
        outputs = [
            {
                "format": "auto_round",
                "name": f"W{bits}, chain {chain}",
                "quantize": {"scheme": f"W{bits}A16", "chain": chain},
            }
            for bits in args.bits
            for chain in args.chains
        ]
        recipe = {
            "model": args.model,
            "quantize": {"group_size": 64},
            "calibration": {"data": work / "valid.txt", "samples": args.samples, "tokens": 512},
            "eval": {"data": work / "test.txt", "samples": args.windows},
            "outputs": outputs,
        }
        options = [f"--workers={len(os.sched_getaffinity(0))}", "--threads=1"]
        measure_quarry(recipe, work / "out", options + [f"--set={key}" for key in args.set])
        for output in json.loads((work / "out/report.json").read_text())["outputs"]:
            print(f"{output['name']:14} KL {output['eval']['kl']:.4f}")


if __name__ == "__main__":
    main()
