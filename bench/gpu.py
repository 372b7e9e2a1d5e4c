"""Measures one block of each published shape on a GPU, beside auto-round. Needs no network."""

import argparse
import contextlib
import functools
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from bench.shapes import write_lifelike

Row = dict[str, Any]

BLOCKS: dict[str, tuple[str, Row]] = {
    "llama-8b": ("llama-8b", {}),
    "27b-linear": ("27b", {"layer_types": ["linear_attention"]}),
    "27b-full": ("27b", {"layer_types": ["full_attention"]}),
    "35b-a3b": ("35b-a3b", {"layer_types": ["linear_attention"]}),
}
TINY = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
TINY_EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
TINY_SHAPES = {
    "llama-8b": TINY | {"intermediate_size": 256},
    "27b": TINY | TINY_DELTA | {"intermediate_size": 256},
    "35b-a3b": TINY | TINY_DELTA | TINY_EXPERTS | {"num_experts": 8, "num_experts_per_tok": 2},
}
UNQUANTIZED = ("shared_expert_gate", "in_proj_a", "in_proj_b")
HELD_OUT = 8
SHORT_RUN = 12


def quantized_layers(block: Any) -> dict[str, torch.Tensor]:
    """Views of the weights that both tools must quantize, by the names that they write."""
    layers = {
        name: layer.weight
        for name, layer in block.named_modules()
        if isinstance(layer, torch.nn.Linear) and not name.endswith(UNQUANTIZED)
    }
    if experts := getattr(block.mlp, "experts", None):
        for index, down in enumerate(experts.down_proj):
            gate, up = experts.gate_up_proj[index].chunk(2)
            for name, weight in (("gate", gate), ("up", up), ("down", down)):
                layers[f"mlp.experts.{index}.{name}_proj"] = weight
    return {f"model.layers.0.{name}.weight": weight for name, weight in layers.items()}


def judge(folder: Path, quantized: Path, tokens: torch.Tensor, device: str) -> Row:
    """In float32: the error is |y_q - y|² / |y - x|², and the block's gain |y - x| / |x|."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=device, experts_implementation="eager"
    ).model.float()
    model.requires_grad_(False)
    model.norm = torch.nn.Identity()
    tokens = tokens.to(device)

    def forward() -> torch.Tensor:
        return torch.cat([model(part, use_cache=False)[0] for part in tokens.split(4)])

    x, y = model.embed_tokens(tokens), forward()
    layers, weights = quantized_layers(model.layers[0]), load_file(quantized, device=device)
    if odd := sorted(layers.keys() ^ weights.keys()):
        raise ValueError(f"{len(odd)} layers are missing or unexpected, such as {odd[:4]}")
    for name, weight in weights.items():
        groups = weight.reshape(-1, 128).sort().values
        if weight.shape != layers[name].shape or groups.diff().count_nonzero(1).max() > 15:
            raise ValueError(f"{name} is not the layer in 4 bits with groups of 128")
        layers[name].copy_(weight)
    added = (y - x).square().sum()
    return {
        "error": float((forward() - y).square().sum() / added),
        "gain": float((added / x.square().sum()).sqrt()),
    }


class Peer:
    """A bench.peer_block process. One that fails or is late is ended, and replaced when needed."""

    def __init__(self, device: str, log: Path) -> None:
        self.device, self.log = device, log
        self.process: subprocess.Popen[str] | None = self.start()

    def start(self) -> subprocess.Popen[str]:
        with self.log.open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "bench.peer_block", self.device],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=Path(__file__).resolve().parent.parent,
                env={"TORCHINDUCTOR_COMPILE_THREADS": "6", "HF_HUB_OFFLINE": "1"} | os.environ,
                process_group=0,
            )

    def send(self, **request: Any) -> None:
        self.process = self.process or self.start()
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # receive() tells why.
            os.write(self.process.stdin.fileno(), f"{json.dumps(request, default=str)}\n".encode())

    def receive(self, deadline: float) -> Row:
        assert self.process and self.process.stdout
        ready = select.select([self.process.stdout], [], [], max(0, deadline - time.monotonic()))[0]
        if ready and (line := self.process.stdout.readline()):
            return dict(json.loads(line))
        self.stop()
        tail = self.log.read_text(errors="replace")[-1200:]
        raise RuntimeError(f"auto-round {'ended' if ready else 'timed out'}:\n{tail}")

    def stop(self) -> None:
        if self.process:
            os.killpg(self.process.pid, signal.SIGKILL)  # With its compilers.
            self.process.wait()
            self.process = None


class Bench:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.work = args, work
        self.start = time.monotonic()
        self.failed = False
        earlier = args.json.read_text().splitlines() if args.json and args.json.exists() else []
        self.rows = {(row["shape"], row["run"]): row for row in map(json.loads, earlier)}

        self.tiny = args.device == "cpu"
        self.card = "cpu" if self.tiny else torch.cuda.get_device_name(args.device)
        self.vocabulary, samples, tokens = (512, 16, 64) if self.tiny else (32768, 128, 2048)
        torch.manual_seed(0)
        rows = torch.randint(self.vocabulary, (samples + HELD_OUT, tokens))
        self.held_out = rows[samples:]
        self.ids, self.out = work / "ids.safetensors", work / "out.safetensors"
        save_file({"tokens": rows[:samples].int()}, self.ids)

    def model(self, shape: str) -> Path:
        folder = self.work / shape
        if not folder.exists():
            base, changes = BLOCKS[shape]
            changes = changes | {"num_hidden_layers": 1, "vocab_size": self.vocabulary}
            changes |= TINY_SHAPES[base] if self.tiny else {}
            write_lifelike(folder, base, self.args.device, **changes)
            torch.cuda.empty_cache()
            # auto-round wants a tokenizer even when it is given ids.
            words = Tokenizer(WordLevel({"?": 0}, unk_token="?"))
            PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return folder

    def record(self, shape: str, run: str, measure: Callable[[], Row]) -> Row | None:
        """Publishes a measurement or its failure at once, and goes on either way."""
        row: Row = {"shape": shape, "run": run}
        try:
            row |= measure()
        except Exception as error:
            row["failure"] = f"{type(error).__name__}: {error}"
            self.failed = True
        torch.cuda.empty_cache()
        text = (f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
        print(f"[{time.monotonic() - self.start:3.0f} s]", *text, flush=True)
        self.rows[shape, run] = row
        if self.args.json:
            with self.args.json.open("a") as file:
                print(json.dumps(row | {"device": self.card}), file=file)
        return None if "failure" in row else row

    def score(self, shape: str, run: str) -> None:
        arguments = self.model(shape), self.out, self.held_out, self.args.device
        self.record(shape, f"{run} error", functools.partial(judge, *arguments))
        self.out.unlink(missing_ok=True)

    def quarry_once(self, shape: str, method: str) -> Row:
        steps = self.args.iterations if method == "autoround" else 0
        command = [self.args.program, self.model(shape), self.ids, self.out, self.args.device]
        output = subprocess.check_output(
            [*command, method, str(steps)], text=True, timeout=self.args.timeout
        )
        *remarks, last = output.strip().splitlines()
        sys.stdout.writelines(f"{line}\n" for line in remarks)
        return dict(json.loads(last))

    def quarry(self) -> None:
        for shape in self.args.shapes:
            for method in self.args.methods:
                if self.record(shape, method, functools.partial(self.quarry_once, shape, method)):
                    self.score(shape, method)

    def peer_once(self, peer: Peer, shape: str, compiled: bool, whole: bool) -> Row | None:
        def measure() -> Row:
            steps, out = (self.args.iterations, self.out) if whole else (SHORT_RUN, None)
            peer.send(
                model=self.model(shape), ids=self.ids, steps=steps, compiled=compiled, out=out
            )
            return {"steps": steps} | peer.receive(time.monotonic() + self.args.timeout)

        return self.record(shape, "peer compiled" if compiled else "peer eager", measure)

    def peer_shape(self, peer: Peer, shape: str) -> None:
        eager = self.peer_once(peer, shape, compiled=False, whole=False)
        compiled = self.peer_once(peer, shape, compiled=True, whole=True)
        tuned = compiled or (eager and self.peer_once(peer, shape, compiled=False, whole=True))
        peer.stop()
        if runs := [run for run in (eager, tuned) if run]:
            # The best of each part, which leaves out whatever either run had yet to compile.
            parts = "before_seconds", "step_seconds", "after_seconds", "peak_bytes"
            before, step, after, peak = (min(run[part] for run in runs) for part in parts)
            seconds = before + self.args.iterations * step + after
            best = {"seconds": seconds, "step_seconds": step, "peak_bytes": peak}
            self.record(shape, "peer", lambda: best)
        if tuned:
            self.score(shape, "peer")

    def peer(self) -> None:
        """All shapes compile at once. Then each is timed while the others wait."""
        logs = self.args.logs or self.work
        logs.mkdir(parents=True, exist_ok=True)
        peers = {name: Peer(self.args.device, logs / f"{name}.log") for name in self.args.shapes}
        try:
            deadline = time.monotonic() + self.args.warm_up_timeout
            for shape, peer in peers.items():
                peer.send(model=self.model(shape), ids=self.ids)
            warm = {
                shape: self.record(shape, "peer warm-up", functools.partial(peer.receive, deadline))
                for shape, peer in peers.items()
            }
            for shape in sorted(peers, key=lambda shape: not warm[shape]):
                self.peer_shape(peers[shape], shape)
        finally:
            for peer in peers.values():
                peer.stop()

    def table(self) -> None:
        print(f"\n{self.card}; in brackets, Quarry's speed-up, and its share of memory and error")
        print(f"{'':26}{'step, ms':>18}{'block, s':>18}{'peak, GiB':>18}{'block error':>18}")
        columns = {"step_seconds": 1e3, "seconds": 1, "peak_bytes": 2**-30, "error": 1}
        for shape in BLOCKS:
            peer = self.figures(shape, "peer")
            for run in ("peer eager", "peer compiled", "peer", "autoround", "auto"):
                own, cells = self.figures(shape, run), []
                for key, unit in columns.items():
                    cell = f"{own[key] * unit:.4g}" if own.get(key) else "-"
                    if own.get(key) and peer.get(key) and not run.startswith("peer"):
                        share = own[key] / peer[key]
                        cell += f" ({1 / share:.2f}×)" if "seconds" in key else f" ({share:.0%})"
                    cells.append(f"{cell:>18}")
                if own:
                    print(f"{shape:12}{run:14}{''.join(cells)}")

    def figures(self, shape: str, run: str) -> Row:
        return {**self.rows.get((shape, f"{run} error"), {}), **self.rows.get((shape, run), {})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tools, methods = ["quarry", "peer"], ["autoround", "auto"]
    parser.add_argument("--program", type=Path, help="Quarry's side of the benchmark")
    parser.add_argument("--shapes", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu for tiny shapes")
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--json", type=Path, help="gains a line per result; the table has them all")
    parser.add_argument("--logs", type=Path, help="a folder for auto-round's logs")
    parser.add_argument("--timeout", type=float, default=150, help="seconds for each measurement")
    parser.add_argument("--warm-up-timeout", type=float, default=300)
    args = parser.parse_args()
    if "quarry" in args.tools and not (args.program and args.program.is_file()):
        parser.error("--program must name Quarry's benchmark program, unless --tools is peer")
    if not re.fullmatch(r"cpu|cuda:\d+", args.device):
        parser.error("--device must be cpu or cuda:N")
    if args.iterations < 2:
        parser.error("--iterations must be at least 2")
    args.program = args.program and args.program.resolve()

    # The judge takes transformers' plain delta rule, not the peer's kernels.
    sys.modules["fla"] = None  # type: ignore[assignment]
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(args, Path(work))
        for tool in args.tools:
            getattr(bench, tool)()
        bench.table()
    sys.exit(bench.failed)


if __name__ == "__main__":
    main()
