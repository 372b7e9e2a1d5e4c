"""Each mistake ends with status 2 and one message that names the cause and the fix."""

import pytest
from harness import edit_json
from models import make_model
from safetensors.torch import load_file, save_file


def assert_says(message, words):
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("quantize:\n  iteratons: 5", ["line 3", "quantize.iteratons", "mean 'iterations'"]),
        ("quantise: {}", ["line 2", "mean 'quantize'"]),
        ("outputs:\n- format: auto_round\n  nme: a", ["line 4", "mean 'name'"]),
        ("seed: 1\nseed: 2", ["line 3", "twice"]),
        ("quantize:\n  iterations: many", ["line 3", "whole number"]),
        ("quantize: {chain: 0}", ["'all' or"]),
        ("quantize: {symmetric: maybe}", ["true or false"]),
        ("quantize: rtn", ["line 2", "takes keys"]),
        ("quantize:\n  skip: [*.down_proj]", ["line 3", "quotes"]),
        ("quantize: {scheme: W5A16}", ["W5A16", "W4A16"]),
        ("quantize: {method: autorond}", ["mean 'autoround'"]),
        ("outputs: [autoround]", ["mean 'auto_round'"]),
        ("outputs: [auto_round, auto_round]", ["its own 'name'"]),
        ("outputs: [{format: auto_round, name: ../up}]", ["plain folder name"]),
        ("quantize: {skip: [lm_haed]}", ["'lm_haed'", "mean 'lm_head'", "optional"]),
        ("quantize: {skip: [down_proj]}", ["mean '*.down_proj'"]),
        ("quantize: {skip: ['*.mlp.gate']}", ["matches no layer"]),
        ("quantize: {skip: ['*']}", ["no layer", "leave at least one"]),
        ("quantize: {overrides: [{layers: '*.dwn_proj', scheme: W8A16}]}", ["'*.down_proj'"]),
        ("quantize: {overrides: [{layers: 'lm_*', scheme: W8A16}]}", ["mean 'lm_head'"]),
        ("quantize: {overrides: [{layers: '*'}]}", ["needs a scheme"]),
        (
            "quantize: {overrides: [{layers: '*q_proj', scheme: W8A16}], skip: ['*k_proj']}",
            ["fuse", "make them agree"],
        ),
        ("quantize: {group_size: 96}", ["group_size 96", "Use 128"]),
        ("calibration: {data: nowhere.txt}", ["nowhere.txt", "give a file"]),
        ("calibration: {tokens: 512}", ["limit of 256"]),
    ],
)
def test_recipe_mistakes(quarry, tiny, lines, words):
    quarry.recipe.write_text(f"model: {tiny}\n{lines}\n")
    assert_says(quarry.refusal(command="plan"), words)
    assert_says(quarry.refusal(), words)


def test_mistakes_on_the_command_line(quarry, recipe):
    quarry.write(recipe)
    assert_says(quarry.refusal("--set", "quantize.schem=W8A16"), ["--set", "mean 'scheme'"])
    assert_says(quarry.refusal("--set", "quantise.scheme=W8A16"), ["--set", "mean 'quantize'"])
    assert_says(quarry.refusal("--set", "seed"), ["KEY=VALUE"])
    assert_says(quarry.refusal("--set", "model=./nowhere"), ["not a folder"])
    assert_says(quarry.refusal("--set", "model="), ["needs the key 'model'"])
    quarry("run", quarry.recipe, "--workers", 0, status=2)
    quarry("run", "nowhere.yaml", status=2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, ["'mamba'", "llama, mistral", "qwen3_5"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "not implemented", "silu"]),
        ({"rope_scaling": {"type": "proportional"}}, ["proportional", "not implemented"]),
        (
            {"rope_scaling": {"type": "longrope", "long_factor": [1]}},
            ["long_factor", "16 positive"],
        ),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"layer_types": ["sliding_attention"] * 3}, ["layer_types"]),
        ({"layer_types": ["full_attention"]}, ["1 'layer_types' for 3 blocks"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["ForCausalLM"]),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, ["code of its own"]),
        ({"quantization_config": {}}, ["quantized already"]),
        ({"intermediate_size": 512}, ["shape", "own config"]),
        ({"num_hidden_layers": 4}, ["lacks 9 tensors"]),
        ({"hidden_size": "wide"}, ["hidden_size"]),
    ],
)
def test_config_mistakes(quarry, recipe, own_model, changes, words):
    edit_json(own_model / "config.json", **changes)
    quarry.write(recipe | {"model": own_model})
    assert_says(quarry.refusal(), words)


def test_a_tensor_that_the_config_does_not_explain(quarry, recipe, tmp_path):
    model = make_model(tmp_path / "model", mlp_bias=True)
    edit_json(model / "config.json", mlp_bias=False)
    quarry.write(recipe | {"model": model})
    assert_says(quarry.refusal(), ["down_proj.bias", "misread"])


def test_damaged_shards_cost_nothing_that_was_computed(quarry, recipe, tmp_path):
    model = make_model(tmp_path / "model", shard="300KB")
    quarry.write(recipe | {"model": model})
    quarry.run()
    shard = sorted(model.glob("*.safetensors"))[2]
    whole = shard.read_bytes()

    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    name = max(tensors)
    tensors[name].view(-1)[-1] = float("nan")
    save_file(tensors, shard)
    assert_says(quarry.refusal(), [name, shard.name, "NaN"])
    shard.write_bytes(whole[:-1])
    assert_says(quarry.refusal(), [shard.name, "cut short", "again"])
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_says(quarry.refusal(), [shard.name, "LFS pointer"])
    shard.unlink()
    assert_says(quarry.refusal(), [shard.name, "missing", "again"])

    shard.write_bytes(whole)
    assert quarry.run()["jobs"]["executed"] == 0


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"", ["too little calibration text", "has 0 bytes", "need 1024", "lower"]),
        ("a.txt", b"the " * 500, ["too little calibration text", "tokens, but 16", "need 1024"]),
        (
            "a.jsonl",
            b'{"input_ids": [5]}\n' * 1100,
            ["too little eval text", "1100", "eval: false"],
        ),
        ("a.txt", "fine\ncafé".encode("latin-1"), ["line 2", "UTF-8"]),
        ("a.txt", "wide".encode("utf-16"), ["line 1", "UTF-8"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', ["line 2", "JSON object"]),
        ("a.jsonl", b'{"text": "a"}\r{"text": "b"}\r', ["line 1", "CR alone"]),
        ("a.jsonl", b'{"body": "a"}\n', ["line 1", "'text'", "'input_ids'"]),
        ("a.jsonl", b'{"input_ids": [1, 99999]}\n', ["line 1", "99999"]),
        ("a.parquet", b"not parquet", ["Parquet"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_data_mistakes(quarry, recipe, name, content, words):
    (quarry.folder / name).write_bytes(content + b"\n" * 600 if "line" in words[0] else content)
    quarry.write(recipe | {"calibration": recipe["calibration"] | {"data": name}})
    assert_says(quarry.refusal(), words)


def test_an_unknown_tokenizer_rule(quarry, recipe, own_model):
    edit_json(own_model / "tokenizer.json", pre_tokenizer={"type": "UnicodeScripts"})
    quarry.write(recipe | {"model": own_model})
    assert_says(quarry.refusal(), ["UnicodeScripts", "not implemented"])
