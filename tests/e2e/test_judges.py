"""Quarry's tokens and scores against `tokenizers`, transformers and auto-round."""

import json
import random
import subprocess

import pytest
from families import make_variant
from harness import PROBE
from models import MIXED, tokenizer
from scores import assert_scores_match, held_out, kl_by_name, output
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import inputs, judge


@pytest.mark.parametrize(
    "style", ["smollm2", "qwen", "llama3", "llama2", "metaspace", "gemma", "phi4"]
)
def test_token_ids(style, tmp_path):
    path = judge.smollm2() / "tokenizer.json"
    if style != "smollm2":
        path = tmp_path / "tokenizer.json"
        tokenizer(style).save(str(path))
    draw = random.Random(0)
    parts = [text[i : i + 3] for text in MIXED[:-1] for i in range(len(text))] + ["<pad>", "<new>"]
    texts = MIXED + ["".join(draw.choices(parts, k=12)) for _ in range(500)]
    texts += [judge.wikitext("valid"), judge.wikitext("test")]
    (tmp_path / "texts").write_text(json.dumps(texts))

    found = json.loads(subprocess.check_output([PROBE, "tokens", path, tmp_path / "texts"]))
    expected = Tokenizer.from_file(str(path)).encode_batch_fast(texts)
    wrong = [t[:80] for t, ids, e in zip(texts, found, expected, strict=True) if ids != e.ids]
    assert not wrong


@pytest.mark.parametrize("symmetric", [True, False])
def test_every_scheme_loads_and_tuning_beats_rounding(quarry, recipe, tiny, symmetric):
    methods = ["rtn", "autoround", "gptq", "refit"]
    outputs = [
        output(f"{method}{bits}", method=method, scheme=f"W{bits}A16", symmetric=symmetric)
        for bits in (2, 3, 4, 8)
        for method in methods
    ]
    quarry.write(recipe | {"outputs": outputs, "eval": {"samples": 8}})
    report = quarry.run("--set", "quantize.iterations=60")
    assert_scores_match(report, tiny, quarry.out, held_out(8, 64))
    kl = kl_by_name(report)
    assert kl["rtn2"] > kl["rtn3"] > kl["rtn4"] > kl["rtn8"]
    assert all(kl[f"{m}{bits}"] < kl[f"rtn{bits}"] for m in methods[1:] for bits in (2, 3, 4))


@pytest.mark.parametrize("variant", ["llama-biases-tied", "qwen2", "qwen3"])
def test_mixed_layers_of_sharded_sources_load(quarry, recipe, variant, tmp_path):
    model = make_variant(tmp_path / "model", variant, shard="300KB")
    rules = {
        "chain": 2,
        "skip": ["model.layers.0.self_attn.*", "model.layers.1.*"],
        "overrides": [
            {"layers": "*.down_proj", "scheme": "W8A16", "group_size": 32},
            {"layers": "*.2.self_attn.k_proj", "scheme": "W3A16", "symmetric": False},
        ],
    }
    quarry.write(recipe | {"model": model, "outputs": [output("mixed", **rules)]})
    assert_scores_match(quarry.run(), model, quarry.out, held_out(4, 64))


def test_quickstart_chats_and_is_scored_truly(quarry, tmp_path):
    quarry.recipe = judge.ROOT / "recipes/quickstart.yaml"
    assert quarry.run(timeout=1800)["outputs"][0]["eval"]["top1"] > 0.7

    folder = quarry.out / "auto_round"
    chat = AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = chat.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]
    answer = chat.decode(ids[prompt["input_ids"].shape[1] :])
    print(answer)
    assert "Paris" in answer

    (tmp_path / "test.txt").write_text(judge.wikitext("test"))
    report = quarry.run("--set", "eval={data: test.txt, samples: 4, tokens: 512}")
    assert not [job for job in report["done"] if not job.startswith(("tokenize", "eval", "score"))]
    windows = inputs.windows(judge.wikitext("test"), 4, 512)
    assert_scores_match(report, judge.smollm2(), quarry.out, windows)
