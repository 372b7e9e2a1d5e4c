"""Quarry's tokens, logits and scores against `tokenizers`, transformers and auto-round."""

import json
import random
import subprocess

import pytest
import torch
from harness import PROBE, edit_json
from models import MIXED, VOCABULARY, make_model, tokenizer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import inputs, judge


@pytest.mark.parametrize("style", ["smollm2", "qwen", "llama3", "llama2", "metaspace"])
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


def assert_logits_match(model, ids, folder):
    save_file({"ids": ids}, folder / "ids")
    subprocess.check_call([PROBE, "logits", model, folder / "ids", folder / "logits"])
    with torch.inference_mode():
        expected = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids).logits
    error = (load_file(folder / "logits")["logits"] - expected).abs().max()
    assert error < 1e-4 * expected.abs().max()


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, "factor": 4.0} | keys}


TRAINED = {"original_max_position_embeddings": 64}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biases-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 48},
    ),
    "llama-linear": ("llama", rope("linear")),
    "llama-dynamic": ("llama", rope("dynamic")),
    "llama-3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "qwen2": ("qwen2", {"dtype": torch.float16}),
    "qwen2-yarn": ("qwen2", rope("yarn", **TRAINED)),
    "qwen3": ("qwen3", {"dtype": torch.float32}),
    "qwen3-biases": ("qwen3", {"attention_bias": True, "head_dim": 16}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_of_tiny_models(variant, tmp_path):
    family, settings = VARIANTS[variant]
    model = make_model(tmp_path / "model", family, **settings)
    assert_logits_match(model, torch.randint(VOCABULARY, (2, 150)), tmp_path)


def test_logits_with_the_older_rope_spelling(own_model, tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    edit_json(
        own_model / "config.json", rope_parameters=None, rope_theta=300.0, rope_scaling=scaling
    )
    assert_logits_match(own_model, torch.randint(VOCABULARY, (2, 150)), tmp_path)


def test_logits_of_smollm2(tmp_path):
    ids = torch.tensor(inputs.windows(judge.wikitext("test"), 2, 200))
    assert_logits_match(judge.smollm2(), ids, tmp_path)


def assert_scores_match(report, source, out, windows):
    outputs = report["outputs"]
    scores = judge.score(source, [out / output["name"] for output in outputs], windows)
    for output, expected in zip(outputs, scores, strict=True):
        found = output["eval"]
        print(output["name"], found, expected)
        assert found["kl"] == pytest.approx(expected.kl, rel=0.02)
        assert found["perplexity"] == pytest.approx(expected.perplexity, rel=0.005)
        assert found["source_perplexity"] == pytest.approx(expected.source_perplexity, rel=0.005)
        assert found["top1"] == pytest.approx(expected.top1, abs=0.01)
        assert output["bytes"] == sum(f.stat().st_size for f in (out / output["name"]).iterdir())


def output(name, **quantize):
    return {"format": "auto_round", "name": name, "quantize": quantize}


def held_out(count, tokens):
    ids = tokenizer("qwen").encode(judge.wikitext("valid")[:60_000]).ids[16 * 64 :]
    return [ids[i * tokens : (i + 1) * tokens] for i in range(count)]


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
    kl = {output["name"]: output["eval"]["kl"] for output in report["outputs"]}
    assert kl["rtn2"] > kl["rtn3"] > kl["rtn4"] > kl["rtn8"]
    assert all(kl[f"{m}{bits}"] < kl[f"rtn{bits}"] for m in methods[1:] for bits in (2, 3, 4))


@pytest.mark.parametrize("variant", ["llama-biases-tied", "qwen2", "qwen3"])
def test_mixed_layers_of_sharded_sources_load(quarry, recipe, variant, tmp_path):
    family, settings = VARIANTS[variant]
    model = make_model(tmp_path / "model", family, shard="300KB", **settings)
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
