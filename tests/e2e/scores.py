"""Holds a run's reported scores against those of its outputs in their own loaders."""

import functools
import gc
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from models import tokenizer

from bench import judge


def never_collect():
    """The peers collect garbage again and again, which would take most of their time."""
    gc.disable()
    gc.collect = lambda generation=2: 0


@functools.cache
def process_for(_loader):
    """Loaders patch transformers' classes, and in one process would mislead each other."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    return ProcessPoolExecutor(1, context, never_collect)


def predict_all(folder, windows):
    return [logs.numpy() for logs in judge.predict(folder, windows)]


def score_apart(source, folder, windows):
    config = json.loads((folder / "config.json").read_text())
    loader = "gptqmodel" if judge.needs_gptqmodel(config) else "transformers"
    if config["quantization_config"]["quant_method"] == "auto-round":
        loader = "auto-round"
    if "num_experts_per_tok" not in config.get("text_config", config):
        return process_for(loader).submit(judge.score, source, [folder], windows).result(300)[0]
    # Where a loader has taken experts apart, the source's no longer load.
    pairs = (("source", source), (loader, folder))
    started = [process_for(name).submit(predict_all, own, windows) for name, own in pairs]
    return judge.compare([map(torch.from_numpy, own.result(300)) for own in started], windows)[0]


def assert_scores_match(report, source, out, windows):
    for output in report["outputs"]:
        expected = score_apart(source, out / output["name"], windows)
        found = output["eval"]
        print(output["name"], found, expected)
        assert found["kl"] == pytest.approx(expected.kl, rel=0.005)
        assert found["perplexity"] == pytest.approx(expected.perplexity, rel=0.005)
        assert found["source_perplexity"] == pytest.approx(expected.source_perplexity, rel=0.005)
        assert found["top1"] == pytest.approx(expected.top1, abs=0.01)
        assert output["bytes"] == sum(f.stat().st_size for f in (out / output["name"]).iterdir())


def output(name, format="auto_round", **quantize):
    return {"format": format, "name": name, "quantize": quantize}


def held_out(count, tokens, skipped=16 * 64):
    """What eval reads of the `text` fixture."""
    ids = tokenizer("qwen").encode(judge.wikitext("valid")[:60_000]).ids[skipped:]
    return [ids[i * tokens : (i + 1) * tokens] for i in range(count)]


def kl_by_name(report):
    return {output["name"]: output["eval"]["kl"] for output in report["outputs"]}
