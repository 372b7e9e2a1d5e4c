"""Each format in its own public loader, and what the plan refuses for it."""

import json
import re

import pytest
import torch
from families import FAMILIES, add_mtp, draft_logits, edit_tensors, fuse_experts, make_variant
from safetensors.torch import load_file
from scores import assert_scores_match, held_out, kl_by_name, output

from bench import judge

FORMATS = ["auto_round", "gptq", "awq", "compressed_tensors"]
MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
HEAD = {"layers": "lm_head", "scheme": "W4A16"}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_accounted_for(source, folder):
    """Every source tensor is there unchanged, or its layer is packed."""
    stored = load_file(folder / "model.safetensors")
    packed = {name.rsplit(".", 1)[0] for name in stored if name.endswith(("scales", "_scale"))}
    for name, tensor in load_file(source / "model.safetensors").items():
        if "block_sparse_moe" in name and folder.name != "compressed_tensors":
            name = re.sub("|".join(MIXTRAL_NAMES), lambda match: MIXTRAL_NAMES[match[0]], name)
        assert name.removesuffix(".weight") in packed or stored[name].equal(tensor), name


@pytest.mark.parametrize("variant", FAMILIES)
def test_one_tuning_serves_all_formats(quarry, recipe, variant, tmp_path):
    model = make_variant(tmp_path / "model", variant)
    rules = {"method": "gptq", "skip": ["*.layers.1.self_attn.*"]}
    rules["skip"] += ["*.layers.1.mlp.*"] if variant == "qwen3_moe" else []
    quarry.write(recipe | {"model": model, "quantize": rules, "outputs": FORMATS})
    report = quarry.run()
    assert all(" of auto_round" in job for job in report["done"] if job.startswith("tune"))
    assert len(set(kl_by_name(report).values())) == 1
    assert_scores_match(report, model, quarry.out, held_out(4, 64))
    for name, planned in zip(FORMATS, quarry.plan()["outputs"], strict=True):
        assert_accounted_for(model, quarry.out / name)
        size = (quarry.out / name / "model.safetensors").stat().st_size
        assert planned["bytes"] == pytest.approx(size, rel=0.15)


def test_every_scheme_of_every_format(quarry, recipe, tiny):
    mixed = [
        {"layers": "*.down_proj", "scheme": "W8A16", "group_size": 32},
        {"layers": "*.1.self_attn.k_proj", "scheme": "W3A16"},
    ]
    floats = [{"layers": "*.mlp.*", "scheme": "NVFP4"}, {"layers": "*.o_proj", "scheme": "FP8"}]
    outputs = [
        output("gptq-2", "gptq", scheme="W2A16"),
        output("gptq-mixed", "gptq", overrides=mixed),
        output("awq-asymmetric", "awq", symmetric=False, group_size=64),
        output("ct-2", "compressed_tensors", scheme="W2A16"),
        output("ct-mixed", "compressed_tensors", overrides=mixed, symmetric=False),
        output("ct-floats", "compressed_tensors", overrides=floats, method="auto"),
    ]
    schemes, methods = ["FP8", "MXFP4", "NVFP4"], ["rtn", "auto", "autoround"]
    outputs += [
        output(f"{scheme}-{method}", "compressed_tensors", scheme=scheme, method=method)
        for scheme in schemes
        for method in methods
    ]
    data = {"calibration": recipe["calibration"] | {"samples": 48}, "eval": {"samples": 8}}
    quarry.write(recipe | data | {"outputs": outputs})
    report = quarry.run("--workers", 2)
    assert_scores_match(report, tiny, quarry.out, held_out(8, 64, 48 * 64))
    kl = kl_by_name(report)
    assert kl["FP8-rtn"] < kl["NVFP4-rtn"] < kl["MXFP4-rtn"]
    assert all(kl[f"{s}-{m}"] < kl[f"{s}-rtn"] for s in schemes for m in methods[1:]), kl


@pytest.mark.parametrize("variant", ["llama-biases-tied", "qwen3_5", "gemma3"])
def test_the_head_is_quantized_on_request(quarry, recipe, variant, tmp_path):
    model = make_variant(tmp_path / "model", variant)
    everything = output("all", overrides=[{"layers": "*", "group_size": 32}])
    rounded = output("rtn", overrides=[HEAD], method="rtn")
    if variant == "gemma3":
        quarry.write({"model": model, "outputs": [output("a", "gptq", overrides=[HEAD])]})
        assert "use format auto_round" in quarry.refusal(command="plan")
    formats = ["auto_round", "compressed_tensors"] if variant == "gemma3" else FORMATS
    outputs = [output(name, name, overrides=[HEAD]) for name in formats]
    rules = {"method": "gptq", "skip": ["*.layers.[12].*"]}
    quarry.write(
        recipe | {"model": model, "quantize": rules, "outputs": [*outputs, everything, rounded]}
    )
    report = quarry.run()
    assert_scores_match(report, model, quarry.out, held_out(4, 64))
    assert "lm_head.q" not in " ".join(load_file(quarry.out / "all/model.safetensors"))
    for name in formats:
        assert_accounted_for(model, quarry.out / name)
        stored = load_file(quarry.out / name / "model.safetensors")
        assert [key for key in stored if "lm_head" in key and "scale" in key]
        config = config_of(quarry.out / name)
        assert not config["tie_word_embeddings"]
        assert not config.get("text_config", config)["tie_word_embeddings"]


def described_bits(config, layer):
    """As auto-round and vLLM look a layer up."""
    own = [own for pattern, own in config["extra_config"].items() if re.search(pattern, layer)]
    blocks = tuple(config["block_name_to_quantize"].split(","))
    return own[0]["bits"] if own else config["bits"] if layer.startswith(blocks) else 16


def unpack_8_bits(stored):
    """The float tensors of an output in GPTQ's layout."""
    floats = {name: x for name, x in stored.items() if name.endswith((".weight", ".bias"))}
    for layer in [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]:
        codes = stored[f"{layer}.qweight"].T.contiguous().view(torch.uint8).float() - 128
        scales = stored[f"{layer}.scales"].T.float()
        floats[f"{layer}.weight"] = codes * scales.repeat_interleave(128, 1)
    return floats


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe"])
def test_mtp_is_tuned_or_kept_and_described_truly(quarry, recipe, variant, tmp_path):
    model = add_mtp(make_variant(tmp_path / "model", variant))
    source = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    edit_tensors(model, fuse_experts)
    outputs = [output("tuned"), output("kept", skip=["mtp.*"]), output("rounded", method="rtn")]
    data = recipe["calibration"] | {"samples": 96}
    changes = {"model": model, "quantize": {"scheme": "W8A16"}, "calibration": data}
    quarry.write(recipe | changes | {"outputs": outputs, "eval": False})
    quarry.run()

    ids = torch.tensor(held_out(16, 64, 96 * 64))
    body = judge.load(model)

    def draft(tensors):
        return draft_logits(body, model, {k: x for k, x in tensors.items() if "mtp." in k}, ids)

    misses = {}
    for name in ("tuned", "kept", "rounded"):
        stored = load_file(quarry.out / name / "model.safetensors")
        config = config_of(quarry.out / name)
        assert config["text_config"]["mtp_num_hidden_layers"] == 1
        for key, tensor in stored.items():
            layer, suffix = key.rsplit(".", 1)
            if suffix == "qweight" or (suffix == "weight" and tensor.dim() == 2):
                bits = described_bits(config["quantization_config"], layer)
                assert bits == (8 if suffix == "qweight" else 16), key
        misses[name] = (draft(unpack_8_bits(stored)) - draft(source)).abs().median()
    assert 0 == misses["kept"] < misses["tuned"] < misses["rounded"]


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_float_layers_beside_a_packed_mtp_block_are_named_alone(quarry, recipe, format, tmp_path):
    model = add_mtp(make_variant(tmp_path / "model", "qwen3_5"))
    rules = {"method": "rtn", "skip": ["model.*.0.mlp.*"]}
    quarry.write(recipe | {"model": model, "quantize": rules, "outputs": [format], "eval": False})
    quarry.run()
    config = config_of(quarry.out / format)["quantization_config"]
    skips = [rule[2:] for rule in config["dynamic"] if rule.startswith("-:")]
    packed = "mtp.layers.0.mlp.down_proj"
    assert [any(re.match(skip, name) for skip in skips) for name in ("mtp.fc", packed)] == [1, 0]
    # vLLM tests both by substring.
    assert not [skip for skip in skips if "mtp" in skip]
    assert not [name for name in config.get("modules_to_not_convert", []) if name in packed]


def test_a_lost_mtp_head_is_no_longer_announced(quarry, recipe, tmp_path):
    model = make_variant(tmp_path / "model", "qwen3_5", mtp_num_hidden_layers=1)
    quarry.write(recipe | {"model": model, "quantize": {"method": "rtn", "skip": ["*.visual.*"]}})
    assert any("announces an MTP head" in note for note in quarry.run()["notes"])
    assert config_of(quarry.out / "auto_round")["text_config"]["mtp_num_hidden_layers"] == 0
    assert (quarry.out / "auto_round/preprocessor_config.json").exists()


def test_activations_beyond_fp16_keep_their_wider_type(quarry, recipe, own_model):
    def amplify(tensors):
        for name in ("layers.1.mlp.down_proj", "layers.1.mlp.up_proj"):
            tensors[f"model.{name}.weight"] *= 300

    edit_tensors(own_model, amplify)
    ids = torch.tensor(held_out(1, 64))
    assert judge.load(own_model)(ids, output_hidden_states=True).hidden_states[2].max() > 1e5
    quarry.write(recipe | {"model": own_model, "outputs": FORMATS})
    report = quarry.run()
    assert {config_of(quarry.out / name)["dtype"] for name in FORMATS} == {"bfloat16"}
    assert_scores_match(report, own_model, quarry.out, held_out(4, 64))


EXPERTS = "*.experts.*"


@pytest.mark.parametrize(
    ("format", "rules", "words"),
    [
        ("auto_round", {"scheme": "NVFP4"}, ["NVFP4", "use format compressed_tensors"]),
        ("gptq", {"symmetric": False}, ["symmetric", "compressed_tensors"]),
        ("gptq", {}, ["layers.1.mlp.down_proj", "skip that block's MLP"]),
        ("awq", {"scheme": "W8A16"}, ["4 bits", "gptq"]),
        ("awq", {"overrides": [{"layers": "*.o_proj", "group_size": 32}]}, ["group size"]),
        ("compressed_tensors", {"scheme": "NVFP4"}, ["experts.0", "MXFP4"]),
        ("compressed_tensors", {"skip": ["*.2.mlp.experts.*"]}, ["stays in float", "auto_round"]),
        (
            "auto_round",
            {"skip": ["*.experts.1.*"], "overrides": [{"layers": EXPERTS, "scheme": "W8A16"}]},
            ["fuse", "make them agree"],
        ),
        (
            "auto_round",
            {"overrides": [{"layers": "*.mlp.gate", "scheme": "W8A16"}]},
            ["matches no layer that can be quantized"],
        ),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_the_plan(quarry, format, rules, words, tmp_path):
    model = make_variant(tmp_path / "model", "qwen3_moe")
    quarry.write({"model": model, "outputs": [output("a", format, **rules)]})
    message = quarry.refusal(command="plan")
    assert [word for word in words if word not in message] == [], message
