"""Each family's mathematics against transformers, and whole runs on each."""

import json
import subprocess

import pytest
import torch
from families import (
    FAMILIES,
    VARIANTS,
    add_mtp,
    draft_logits,
    edit_tensors,
    fuse_experts,
    make_variant,
)
from harness import PROBE, Quarry, digests, edit_json, wait_for
from models import VOCABULARY
from safetensors.torch import load_file, save_file
from scores import assert_scores_match, held_out, kl_by_name, output

from bench import inputs, judge


def probe(model, ids):
    save_file({"ids": ids}, model.parent / "ids")
    subprocess.check_call([PROBE, "logits", model, model.parent / "ids", model.parent / "logits"])
    return {name: x.clone() for name, x in load_file(model.parent / "logits").items()}


def assert_close(found, expected):
    assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


def assert_logits_match(model, ids=None):
    ids = torch.randint(VOCABULARY, (2, 150)) if ids is None else ids
    with torch.inference_mode():
        assert_close(probe(model, ids)["logits"], judge.load(model)(ids).logits)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_of_tiny_models(variant, tmp_path):
    assert_logits_match(make_variant(tmp_path / "model", variant))


LONG = {"short_factor": [1.5] * 12, "long_factor": [3.0] * 12}


@pytest.mark.parametrize(
    ("variant", "keys"),
    [
        ("llama", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        (
            "gemma3_text",
            {
                "rope_theta": 3e3,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 3,
            },
        ),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "su"} | LONG}),
        ("qwen3_next", {"rope_theta": 700.0, "full_attention_interval": 2}),
        ("qwen2-windows", {}),
    ],
)
def test_logits_with_the_older_spellings(variant, keys, tmp_path):
    path = make_variant(tmp_path / "model", variant) / "config.json"
    config = json.loads(path.read_text())
    newer = ("rope_parameters", "layer_types", "partial_rotary_factor", "_sliding_window_pattern")
    path.write_text(json.dumps({k: v for k, v in config.items() if k not in newer} | keys))
    assert_logits_match(path.parent)


def test_logits_of_smollm2(tmp_path):
    (tmp_path / "model").symlink_to(judge.smollm2())
    ids = torch.tensor(inputs.windows(judge.wikitext("test"), 2, 200))
    assert_logits_match(tmp_path / "model", ids)


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe_text", "qwen3_next"])
def test_draft_logits(variant, tmp_path):
    model = add_mtp(make_variant(tmp_path / "model", variant))
    mtp = {k: v.clone() for k, v in load_file(model / "model.safetensors").items() if "mtp." in k}
    ids = torch.randint(VOCABULARY, (2, 50))
    expected = draft_logits(judge.load(model), model, mtp, ids)
    assert_close(probe(model, ids)["draft"][:, :-1], expected)
    edit_tensors(model, fuse_experts)
    assert_close(probe(model, ids)["draft"][:, :-1], expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_tuning_beats_rounding_and_the_output_loads(quarry, recipe, family, tmp_path):
    model = make_variant(tmp_path / "model", family)
    methods = ["rtn", "auto", "autoround", "gptq"]
    outputs = [output(method, method=method) for method in methods]
    data = {"calibration": recipe["calibration"] | {"samples": 96}, "eval": {"samples": 16}}
    quarry.write(recipe | data | {"model": model, "quantize": {}, "outputs": outputs})
    report = quarry.run("--workers", 2, "--set", "outputs.2.quantize.iterations=40")
    kl = kl_by_name(report)
    assert all(kl[method] < kl["rtn"] for method in methods[1:]), kl
    report["outputs"] = report["outputs"][1:2]
    assert_scores_match(report, model, quarry.out, held_out(16, 64, 96 * 64))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3"])
def test_the_model_writes_text_that_it_finds_likely(quarry, recipe, family, tmp_path):
    model = make_variant(tmp_path / "model", family, initializer_range=0.3)
    quarry.write(recipe | {"model": model, "quantize": {"method": "rtn"}})
    other = quarry.run()["outputs"][0]["eval"]["source_perplexity"]
    own = quarry.run("--set", "eval.data=self")["outputs"][0]["eval"]["source_perplexity"]
    assert own < other / 20


def to_fp8(tensors, tile):
    """Returns the tensors as they then stand for bf16 ones."""
    dequantized = dict(tensors)
    for name in [name for name in tensors if "proj" in name and "in_proj_a" not in name]:
        *_, rows, columns = (weight := tensors[name].float()).shape
        scales = 0.002 + torch.rand(*weight.shape[:-2], -(-rows // tile), -(-columns // tile)) / 500
        spread = scales.repeat_interleave(tile, -2).repeat_interleave(tile, -1)[
            ..., :rows, :columns
        ]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales
        dequantized[name] = (tensors[name].float() * spread).bfloat16()
    return dequantized


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp8_source_gives_what_its_bf16_values_would(quarry, recipe, fused, tmp_path):
    model = make_variant(tmp_path / "model", "qwen3_5_moe_text")
    if fused:
        edit_tensors(model, fuse_experts)
    tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    save_file(to_fp8(tensors, 48), model / "model.safetensors")
    rules = {"method": "gptq", "skip": ["*.linear_attn.*"]}
    quarry.write(recipe | {"model": model, "quantize": rules})
    quarry.run()
    expected = digests(quarry.out / "auto_round")

    # The scales lie in a shard of their own.
    shard = {name: f"{name.endswith('_inv')}.safetensors" for name in tensors}
    for file in set(shard.values()):
        save_file({name: x for name, x in tensors.items() if shard[name] == file}, model / file)
    (model / "model.safetensors").unlink()
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard}))
    fp8 = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    edit_json(model / "config.json", quantization_config=fp8)
    assert quarry.run()["jobs"]["cached"] <= 2
    assert digests(quarry.out / "auto_round") == expected

    edit_json(model / "config.json", quantization_config=fp8 | {"weight_block_size": [128, 128]})
    assert "weight_block_size" in quarry.refusal(command="plan")


def test_an_expert_without_tokens_is_rounded_and_listed(quarry, recipe, tmp_path):
    model = make_variant(tmp_path / "model", "qwen3_moe", num_experts_per_tok=1)

    def starve(tensors):
        # The others' logits sum to zero, so one of them always beats this zero.
        router = tensors["model.layers.0.mlp.gate.weight"]
        router[1] = -router[0]
        router[3] = 0

    edit_tensors(model, starve)
    quarry.write(recipe | {"model": model, "outputs": [output("a"), output("b", method="rtn")]})
    report = quarry.run()
    (note,) = [note for note in report["notes"] if "few tokens" in note]
    assert note.endswith(": model.layers.0.mlp.experts.3 (0)")
    tuned, rounded = (load_file(quarry.out / name / "model.safetensors") for name in "ab")
    codes = [f"model.layers.0.mlp.experts.{e}.up_proj.qweight" for e in range(4)]
    assert [tuned[name].equal(rounded[name]) for name in codes] == [False, False, False, True]
    assert_scores_match(report, model, quarry.out, held_out(4, 64))


def test_a_pattern_for_the_router_matches_nothing_else(quarry, recipe, tmp_path):
    model = make_variant(tmp_path / "model", "qwen3_moe")
    quarry.write(recipe | {"model": model, "quantize": {"skip": ["*.mlp.gate"]}})
    layers = quarry.plan()["outputs"][0]["layers"]
    floats = {layer["name"]: layer["reason"] for layer in layers if layer["scheme"] is None}
    assert floats == {f"model.layers.{block}.mlp.gate": "skip *.mlp.gate" for block in (0, 2)}
    assert "model.layers.*.mlp.experts.*.up_proj" in quarry("plan", quarry.recipe).stdout


@pytest.mark.parametrize("method", ["auto", "autoround"])
def test_a_hybrid_mixture_has_the_same_bytes_however_it_is_run(recipe, method, tmp_path):
    model = add_mtp(make_variant(tmp_path / "model", "qwen3_5_moe"))
    rules = {"method": method, "overrides": [{"layers": "lm_head", "scheme": "W8A16"}]}
    rules["iterations"] = 5 if method == "autoround" else 0
    plain, broken = Quarry(tmp_path / "plain"), Quarry(tmp_path / "broken")
    for quarry in (plain, broken):
        quarry.write(recipe | {"model": model, "quantize": rules, "eval": False})
    plain.run("--threads", 1)
    first = broken.start("run", broken.recipe, "--out", broken.out, "--save-every", 0)
    wait_for(lambda: "tune block 1's attention of auto_round: done" in first.log.read_text())
    broken.stop_all()
    broken.run("--workers", 2, "--threads", 3)
    assert digests(broken.out / "auto_round") == digests(plain.out / "auto_round")
