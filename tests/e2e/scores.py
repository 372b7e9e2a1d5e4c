"""Holds a run's reported scores against those of its outputs in their own loaders."""

import pytest
from models import tokenizer

from bench import judge


def assert_scores_match(report, source, out, windows):
    outputs = report["outputs"]
    scores = judge.score(source, [out / output["name"] for output in outputs], windows)
    for output, expected in zip(outputs, scores, strict=True):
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
