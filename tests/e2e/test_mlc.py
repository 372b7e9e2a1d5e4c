"""MLC folders, judged by TVM's reader and compiler, and by transformers."""

import hashlib
import json

import numpy as np
import pytest
import torch
import tvm
from families import edit_tensors, make_variant
from harness import edit_json
from models import make_model, tokenizer
from safetensors.torch import load_file
from scores import held_out, kl_by_name
from tables import assert_refused_unread, export, typed, with_data
from transformers import AutoTokenizer
from tvm import te

from bench import judge, mlc_judge

TYPES = ["q0f16", "q0f32", "q3f16_1", "q4f16_1", "q4f32_1", "q8f32_1"]


def config_of(folder):
    return json.loads((folder / "mlc-chat-config.json").read_text())


def assert_eval_saw_the_files(report, quarry, model):
    windows = held_out(2, 64)
    for output in report["outputs"]:
        decoded = mlc_judge.load(quarry.out / output["name"], model)
        (expected,) = judge.compare(
            [judge.predict(own, windows) for own in (model, decoded)], windows
        )
        assert output["eval"]["kl"] == pytest.approx(expected.kl, rel=1e-3, abs=1e-6)
        assert output["eval"]["perplexity"] == pytest.approx(expected.perplexity, rel=1e-4)


@pytest.mark.parametrize(
    ("variant", "settings", "kind"),
    [
        ("llama-3", {}, "llama"),
        ("mistral", {"tie_word_embeddings": True}, "mistral"),
        ("qwen2", {"intermediate_size": 100}, "qwen2"),
        ("qwen3", {"tie_word_embeddings": True}, "qwen3"),
        ("qwen3-biases", {}, "qwen3"),
        ("qwen3_5", {}, "qwen3_5"),
        ("qwen3_5_text", {}, "qwen3_5"),
    ],
)
def test_each_family_and_type_decodes_to_what_eval_saw(quarry, text, variant, settings, kind):
    model = make_variant(quarry.folder / "model", variant, **settings)
    report = export(quarry, model, *map(typed, TYPES), **with_data(text))
    assert_eval_saw_the_files(report, quarry, model)
    kl = kl_by_name(report)
    assert kl["q0f32"] < 1e-8 and kl["q0f16"] < kl["q8f32_1"] < kl["q4f16_1"] < kl["q3f16_1"]
    assert quarry.plan()["tunings"] == [["q3f16_1"], ["q4f16_1", "q4f32_1"], ["q8f32_1"]]

    config = config_of(quarry.out / "q4f16_1")
    assert (config["model_type"], config["quantization"]) == (kind, "q4f16_1")
    types = {
        name: str(values.dtype)
        for name, values in mlc_judge.read_cache(quarry.out / "q4f16_1").items()
    }
    fused = "qkv_proj" if kind in ("llama", "mistral") else "c_attn"
    assert types[f"model.layers.1.self_attn.{fused}.q_weight"] == "uint32"
    assert ("lm_head.q_scale" in types) != config["model_config"]["tie_word_embeddings"]
    for name, dtype in types.items():
        wide = name.endswith(("A_log", "dt_bias"))
        assert dtype == (
            "float32" if wide else "uint32" if name.endswith("q_weight") else "float16"
        )
        assert "norm" in name or "conv1d" in name or not name.endswith(".weight")


@pytest.mark.parametrize("kind", ["q3f16_1", "q4f16_1"])
def test_every_method_keeps_to_the_grid_and_beats_rounding(quarry, tiny, text, kind):
    methods = {
        "rtn": {},
        "kquant": {},
        "gptq": {},
        "autoround": {"iterations": 30},
        "refit": {"iterations": 10},
    }
    outputs = [
        typed(kind, name, quantize={"method": name} | keys) for name, keys in methods.items()
    ]
    report = export(quarry, tiny, *outputs, **with_data(text))
    assert_eval_saw_the_files(report, quarry, tiny)
    kl = kl_by_name(report)
    assert max(kl["gptq"], kl["autoround"], kl["refit"]) < 0.9 * kl["rtn"]
    # What `kquant` lowers is the weights' own error.
    exact = load_file(tiny / "model.safetensors")["lm_head.weight"].float().numpy()
    heads = [mlc_judge.decode(quarry.out / name)["lm_head.weight"] for name in ("kquant", "rtn")]
    searched, plain = (np.square(head[:, :128] - exact).mean() for head in heads)
    assert searched < 0.95 * plain
    bits = int(kind[1])
    for name in methods:
        cache = mlc_judge.read_cache(quarry.out / name)
        codes = mlc_judge.unpack(cache["model.layers.1.mlp.gate_up_proj.q_weight"], bits)
        assert codes.max() == 2**bits - 2 and not codes[:, 128:].any()
        assert cache["model.layers.1.mlp.gate_up_proj.q_scale"].min() > 0


def round_in_tvm(groups, middle):
    """MLC's formulas, with TVM's own arithmetic and ties."""
    dtype = str(groups.dtype)
    half_range = tvm.tirx.const(middle, dtype)
    weights = te.placeholder(groups.shape, dtype)
    within = te.reduce_axis((0, groups.shape[1]))
    peaks = te.compute(groups.shape[:1], lambda g: te.max(te.abs(weights[g, within]), within))
    scales = te.compute(peaks.shape, lambda g: peaks[g] / half_range)
    levels = te.compute(groups.shape, lambda g, i: te.round(weights[g, i] / scales[g] + half_range))
    kernel = tvm.compile(te.create_prim_func([weights, scales, levels]), "llvm")
    results = [tvm.runtime.empty(shape, dtype) for shape in (groups.shape[:1], groups.shape)]
    kernel["main"](tvm.runtime.tensor(groups), *results)
    return results[0].numpy(), results[1].numpy().clip(0, 2 * middle)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rtn_follows_mlcs_formulas_exactly(quarry, dtype):
    model = make_model(quarry.folder / "model", dtype=dtype)

    def add_odd_rows(tensors):
        tensors["lm_head.weight"][0] = 0
        tensors["lm_head.weight"][1] *= 1e-4
        tensors["lm_head.weight"][2] = torch.arange(128) % 15 / 2

    edit_tensors(model, add_odd_rows)
    export(quarry, model, *map(typed, TYPES[2:]))
    source = load_file(model / "model.safetensors")
    for kind in TYPES[2:]:
        bits, size = int(kind[1]), 40 if kind == "q3f16_1" else 32
        middle = 2 ** (bits - 1) - 1
        cache = mlc_judge.read_cache(quarry.out / kind)
        for layer in ("lm_head", "model.embed_tokens", "model.layers.2.mlp.down_proj"):
            weights = source[f"{layer}.weight"].float().numpy().astype("float" + kind[3:5])
            rows, width = weights.shape
            groups = np.pad(weights, ((0, 0), (0, -width % size))).reshape(-1, size)
            scales, codes = round_in_tvm(groups, middle)
            codes[scales == 0] = middle
            found = mlc_judge.unpack(cache[f"{layer}.q_weight"], bits)
            assert np.array_equal(cache[f"{layer}.q_scale"], scales.reshape(rows, -1))
            assert np.array_equal(found[:, :width], codes.reshape(rows, -1)[:, :width])
            assert found.shape[1] == width + -width % size and not found[:, width:].any()


def render(conversation, turns):
    """As MLC builds a prompt."""
    text = conversation["system_template"].format(system_message=conversation["system_message"])
    for index, turn in enumerate(turns):
        if index > 0 or conversation["add_role_after_system_message"]:
            text += conversation["roles"][turn["role"]] + conversation["role_content_sep"]
        text += turn["content"] + conversation["seps"][-(turn["role"] == "assistant")]
    return text + conversation["roles"]["assistant"] + conversation["role_empty_sep"]


def test_smollm2s_folder(quarry):
    export(quarry, judge.SMOLLM2, typed("q0f16"))
    folder = quarry.out / "q0f16"
    config = config_of(folder)
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    own = AutoTokenizer.from_pretrained(judge.smollm2())
    assert render(config["conv_template"], turns) == own.apply_chat_template(
        turns, tokenize=False, add_generation_prompt=True
    )
    assert config["conv_template"]["stop_token_ids"] == [own.convert_tokens_to_ids("<|im_end|>")]
    assert config["model_config"]["position_embedding_base"] == 100_000
    assert config["model_config"]["rms_norm_eps"] == 1e-5
    assert config["context_window_size"] == config["prefill_chunk_size"] == 8192
    assert config["tokenizer_info"]["token_postproc_method"] == "byte_level"
    assert "tokenizer.json" in config["tokenizer_files"]
    assert all((folder / name).exists() for name in config["tokenizer_files"])

    index = json.loads((folder / "tensor-cache.json").read_text())
    cache = mlc_judge.read_cache(folder)
    assert index["metadata"]["ParamBytes"] == sum(values.nbytes for values in cache.values())
    for number, shard in enumerate(index["records"]):
        assert shard["dataPath"] == f"params_shard_{number}.bin"
        assert hashlib.md5((folder / shard["dataPath"]).read_bytes()).hexdigest() == shard["md5sum"]
        assert shard["nbytes"] <= 32 << 20 or len(shard["records"]) == 1


def test_the_chat_config_is_derived_and_open_to_override(quarry):
    model = make_variant(quarry.folder / "model", "mistral")
    tokenizer("llama2").save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text("{{ '[INST] ' + messages[0]['content'] }}")
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 9], "temperature": 0.6}')
    changes = {"context_window_size": 20, "prefill_chunk_size": 8}
    talk = {"stop_token_ids": [0, 5], "system_message": "Be brief: {x}"}
    export(quarry, model, "mlc", typed("q4f16_1", conv_template="ChatML", **changes | talk))

    usual = config_of(quarry.out / "mlc")
    assert (usual["sliding_window_size"], usual["context_window_size"]) == (24, -1)
    assert usual["temperature"] == 0.6
    assert usual["tokenizer_info"] == {
        "token_postproc_method": "byte_fallback",
        "prepend_space_in_encode": True,
        "strip_space_in_decode": True,
    }
    conversation = usual["conv_template"]
    assert render(conversation, [{"role": "user", "content": "Hi"}]) == "[INST] Hi [/INST]"
    assert (conversation["stop_token_ids"], conversation["system_prefix_token_ids"]) == (
        [1, 9],
        [1],
    )

    changed = config_of(quarry.out / "q4f16_1")
    assert changes.items() <= changed.items() and changes.items() <= changed["model_config"].items()
    assert (talk | {"name": "chatml"}).items() <= changed["conv_template"].items()
    assert changed["sliding_window_size"] == -1
    assert changed["attention_sink_size"] >= 0


def test_activations_beyond_fp16_are_refused(quarry, own_model, recipe):
    edit_tensors(
        own_model, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(1e5)
    )
    quarry.write(recipe | {"model": own_model, "outputs": ["mlc"]})
    assert "'type: q4f32_1'" in quarry.refusal()


@pytest.mark.parametrize(
    ("variant", "keys", "words"),
    [
        ("mixtral", {}, "not for mixtral"),
        ("llama-biases-tied", {}, "no biases"),
        ("qwen2-yarn", {}, "no yarn RoPE"),
        ("llama", {"type": "q4f16"}, "q4f16_1"),
        ("llama", {"quantize": {"symmetric": False}}, "no type for this scheme"),
        ("llama", {"quantize": {"skip": ["*.o_proj"]}}, "quantizes every layer"),
        (
            "llama",
            {"quantize": {"overrides": [{"layers": "lm_head", "scheme": "W8A16"}]}},
            "cannot hold",
        ),
        ("llama", {"prefill_chunk_size": 300}, "at most the context"),
        ("llama", {"stop_token_ids": 5000}, "ids end at 1023"),
        ("llama", {"conv_template": "chat_ml"}, "chatml"),
    ],
)
def test_the_plan_refuses(quarry, variant, keys, words):
    model = make_variant(quarry.folder / "model", variant)
    assert_refused_unread(quarry, model, {"format": "mlc"} | keys, words)


def test_a_bos_token_that_only_the_template_adds(quarry, own_model):
    templates = {"chat_template": {"default": "{{ bos_token }}<｜Assistant｜>"}}
    (own_model / "tokenizer_config.json").write_text(json.dumps(templates))
    export(quarry, own_model, "mlc")
    conversation = config_of(quarry.out / "mlc")["conv_template"]
    assert (conversation["name"], conversation["system_prefix_token_ids"]) == (
        "deepseek_r1_llama",
        [1],
    )


@pytest.mark.parametrize("template", ["### Human: {{ messages }}", "<|user|>{{ eos_token }}"])
def test_an_unknown_chat_template_must_be_named(quarry, own_model, template):
    (own_model / "tokenizer_config.json").write_text("{}")
    edit_json(own_model / "tokenizer_config.json", chat_template=template)
    assert_refused_unread(quarry, own_model, "mlc", "'conv_template'")
    export(quarry, own_model, typed("q0f16", conv_template="LM"))
