"""Quantizes a model with auto-round on given token ids, as one whole process."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from auto_round import AutoRound


def prepare(model: Path, batches: Sequence[torch.Tensor], **options: Any) -> Any:
    return AutoRound(
        str(model),
        sym=True,
        # No padding mask, as with its own data sets. With one, it fails on a hybrid model.
        dataset=[{"input_ids": batch, "attention_mask": None} for batch in batches],
        nsamples=sum(len(batch) for batch in batches),
        seqlen=batches[0].shape[1],
        **options,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("calibration", type=Path, help="JSONL rows of input_ids")
    parser.add_argument("out", type=Path)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--iterations", type=int, default=200, help="0 is plain rounding")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--skip", action="append", default=[], help="a part of layers' names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    lines = args.calibration.read_text().splitlines()
    rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in lines]
    prepare(
        args.model,
        rows,
        scheme=f"W{args.bits}A16",
        group_size=args.group_size,
        iters=args.iterations,
        batch_size=args.batch_size,
        ignore_layers=",".join(args.skip),
        disable_opt_rtn=True if args.iterations == 0 else None,
        seed=args.seed,
        device_map="cpu",
        enable_torch_compile=args.compile,
    ).quantize_and_save(str(args.out), format="auto_round")


if __name__ == "__main__":
    main()
