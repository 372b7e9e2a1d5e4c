"""Times auto-round on a one-block model, for bench.gpu.

Answers each line of JSON on stdin with one on stdout. The process lives on between them, so that a
timed run finds the kernels compiled, as every block of a real model but the first does.
"""

import contextlib
import gc
import importlib
import inspect
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from auto_round.algorithms.composer import AlgorithmComposer
from auto_round.modeling.fused_moe import grouped_experts
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

from bench.peer_autoround import prepare

BATCH = 8


def compile_candidates_at_once() -> None:
    """Triton's autotuner compiles its candidates one by one: minutes for the delta rule's."""
    triton = importlib.import_module("triton")
    tuner = triton.runtime.Autotuner
    prune = tuner.prune_configs

    def prune_and_compile(self: Any, kwargs: dict[str, Any]) -> Any:
        configs = prune(self, kwargs)
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                self.fn.run(*self.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})
        return configs

    tuner.prune_configs = prune_and_compile


def delta_rule_error(heads: int, tokens: int, device: str) -> float:
    """The largest relative error in the output and gradients of the delta rule that transformers
    chose. Some versions of Triton miscompile such kernels for Hopper."""
    qwen = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    chosen = qwen.torch_chunk_gated_delta_rule
    size = (BATCH, tokens, heads)
    q, k, v, slope = torch.randn(4, *size, 128, device=device, dtype=torch.bfloat16)
    g, beta = -0.1 * torch.rand(size, device=device), torch.rand(size, device=device).bfloat16()

    def run(rule: Callable[..., Any], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        out, _ = rule(*inputs[:3], g=inputs[3], beta=inputs[4], use_qk_l2norm_in_kernel=True)
        return [out.detach(), *torch.autograd.grad(out, inputs, slope[: len(out)].to(out))]

    found = run(chosen, [q, k, v, g, beta])
    exact = run(inspect.unwrap(chosen), [tensor[:1].float() for tensor in (q, k, v, g, beta)])
    errors = [(a[:1] - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


@contextlib.contextmanager
def watch(owner: Any, name: str, note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` before and after each call of a function."""
    original = getattr(owner, name)

    def watched(*args: Any, **kwargs: Any) -> Any:
        note()
        result = original(*args, **kwargs)
        note()
        return result

    with patch.object(owner, name, watched):
        yield


def tune(
    model: Path, tokens: torch.Tensor, device: str, steps: int, compiled: bool, out: str | None
) -> dict[str, Any]:
    cuda = device != "cpu"
    times: list[float] = []  # The block's start, the end of each step, and the block's end.
    used: set[str] = set()

    def note_time(*_: Any) -> None:
        if cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    tuner = prepare(
        model,
        tokens.split(BATCH),
        scheme="W4A16",
        group_size=128,
        iters=steps,
        batch_size=BATCH,
        ignore_layers="shared_expert_gate,in_proj_a,in_proj_b",
        device_map=device,
        enable_torch_compile=compiled,
        low_cpu_mem_usage=False,
    )
    counters = torch._dynamo.utils.counters["stats"]
    graphs = counters["unique_graphs"]
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    left_over = torch.cuda.memory_allocated() if cuda else 0
    with contextlib.ExitStack() as stack:
        stack.enter_context(watch(AlgorithmComposer, "compress_block", note_time))
        stack.enter_context(register_optimizer_step_post_hook(note_time))
        if fla := sys.modules.get("fla.ops.gated_delta_rule.chunk"):
            backward = "chunk_gated_delta_rule_bwd"
            stack.enter_context(watch(fla, backward, lambda: used.add("fla")))
        stack.enter_context(watch(grouped_experts, "_native_grouped_mm", lambda: used.add("mm")))
        tuned, _ = tuner.quantize()

    first, *between, last = (end - start for start, end in itertools.pairwise(times))
    step = statistics.median(between[len(between) // 4 :])
    result = {
        "step_seconds": step,
        "before_seconds": first - step,
        "after_seconds": last,
        "wall_seconds": times[-1] - times[0],
        "peak_bytes": torch.cuda.max_memory_allocated() - left_over if cuda else 0,
        "new_graphs": counters["unique_graphs"] - graphs,
    }
    if "linear_attention" in getattr(tuned.config, "layer_types", []):
        result["fla"] = "fla" in used
    if hasattr(tuned.config, "num_experts"):
        result["grouped_mm"] = "mm" in used and not grouped_experts._NATIVE_GROUPED_MM_DISABLED
    if out:
        weights = {
            f"{name}.weight": layer.weight.detach().bfloat16().contiguous()
            for name, layer in tuned.named_modules()
            if isinstance(layer, torch.nn.Linear) and getattr(layer, "bits", 16) < 16
        }
        save_file(weights, out)
    return result


def answer(request: dict[str, Any], device: str) -> dict[str, Any]:
    model, tokens = Path(request["model"]), load_file(request["ids"])["tokens"].long()
    if "steps" in request:
        return tune(model, tokens, device, request["steps"], request["compiled"], request["out"])

    result = {}
    start = time.perf_counter()
    config = json.loads((model / "config.json").read_text())
    if "linear_attention" in config.get("layer_types", []):
        heads = config["linear_num_value_heads"]
        result["delta_rule_error"] = delta_rule_error(heads, tokens.shape[1], device)
        result["delta_rule_seconds"] = time.perf_counter() - start
        print(result, flush=True)
        torch.cuda.empty_cache()
    tune(model, tokens[:BATCH], device, 2, True, None)
    # auto-round collects garbage a dozen times a run, which the compiler's objects would slow.
    gc.collect()
    gc.freeze()
    return result | {"seconds": time.perf_counter() - start}


def main() -> None:
    device = sys.argv[1]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if device == "cpu":
        sys.modules["fla"] = None  # type: ignore[assignment]  # It has no kernels for a CPU.
    else:
        torch.cuda.set_device(device)
        compile_candidates_at_once()
    for line in sys.stdin:
        result = answer(json.loads(line), device)
        gc.collect()
        torch.cuda.empty_cache()
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main()
