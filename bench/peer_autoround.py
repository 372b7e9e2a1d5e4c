"""Quantizes a model with auto-round on given token ids, as one whole process."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from auto_round import AutoRound, AutoScheme
from auto_round.schemes import QuantizationScheme
from transformers import AutoTokenizer


def prepare(model: Path, batches: Sequence[torch.Tensor], **options: Any) -> Any:
    # No padding mask, as with its own data sets. With one, it fails on a hybrid model.
    options.setdefault("dataset", [{"input_ids": own, "attention_mask": None} for own in batches])
    return AutoRound(
        str(model),
        sym=True,
        nsamples=sum(len(batch) for batch in batches),
        seqlen=batches[0].shape[1],
        **options,
    )


def mixed(args: argparse.Namespace, rows: Sequence[torch.Tensor]) -> dict[str, Any]:
    """AutoScheme, with the layers that servers fuse kept alike. It takes only text."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [tokenizer.decode(row[0]) for row in rows]
    args.out.mkdir(exist_ok=True)
    file = args.out / "calibration.jsonl"
    # It would drop a text that came to fewer tokens than before, and cuts off any more.
    file.write_text("".join(json.dumps({"text": text + " . ." * 4}) + "\n" for text in texts))
    scheme = AutoScheme(
        avg_bits=args.mean_bits,
        options=[QuantizationScheme(bits=own, group_size=args.group_size) for own in (2, 3, 4, 8)],
        shared_layers=[["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]],
        ignore_scale_zp_bits=True,
    )
    return {"scheme": scheme, "dataset": str(file)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("calibration", type=Path, help="JSONL rows of input_ids")
    parser.add_argument("out", type=Path)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--mean-bits", type=float, help="mixed, without the scales")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--iterations", type=int, default=200, help="0 is plain rounding")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--skip", action="append", default=[], help="a part of layers' names")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()

    lines = args.calibration.read_text().splitlines()
    rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in lines]
    uniform = {"scheme": f"W{args.bits}A16", "group_size": args.group_size}
    prepare(
        args.model,
        rows,
        **mixed(args, rows) if args.mean_bits else uniform,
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
