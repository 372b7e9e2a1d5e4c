"""GGUF files, judged by llama.cpp itself and by its Python reader."""

import json
import subprocess

import gguf
import numpy as np
import pytest
import torch
from families import VARIANTS, add_mtp, make_variant
from harness import LLAMA_PROBE, edit_json
from models import MIXED, make_model, tokenizer
from scores import held_out, kl_by_name
from tables import (
    assert_refused_unread,
    draw_ids,
    export,
    make_runnable,
    source_logits,
    typed,
    with_data,
)
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from bench import judge, mlc_judge

QUANTIZED = ["Q8_0", "Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "Q6_K"]


def file_of(quarry, name):
    (path,) = (quarry.out / name).glob("*.gguf")
    return path


def call(*words):
    result = subprocess.run(list(map(str, words)), capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr[-2000:].decode(errors="replace")
    return result.stdout.decode()


def llama_logits(path, ids):
    folder = path.parent.parent
    (folder / "ids").write_text(json.dumps(ids))
    call(LLAMA_PROBE, "logits", path, folder / "ids", folder / "logits")
    return torch.from_numpy(np.fromfile(folder / "logits", np.float32)).view(len(ids), -1)


def assert_tokens_match(path, model, texts):
    (path.parent.parent / "texts").write_text(json.dumps(texts))
    found = json.loads(call(LLAMA_PROBE, "tokens", path, path.parent.parent / "texts"))
    expected = Tokenizer.from_file(str(model / "tokenizer.json")).encode_batch_fast(texts)
    assert not [t[:80] for t, ids, e in zip(texts, found, expected, strict=True) if ids != e.ids]


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def key_of(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {"qwen3-biases"}))
def test_each_family_computes_what_transformers_does(quarry, variant):
    model = make_runnable(quarry.folder / "model", variant)
    export(quarry, model, typed("F32"), typed("F16"))
    path = file_of(quarry, "F32")
    context = key_of(path, key_of(path, "general.architecture") + ".context_length")
    # llama.cpp takes longrope's long factors for all of a long context, which is at least 256.
    ids = draw_ids(min(context, 210))
    if variant == "phi3":
        edit_json(model / "config.json", original_max_position_embeddings=10)
        export(quarry, model, typed("F32"), typed("F16"))
    expected = source_logits(model, ids)
    # Its GELU is a table of fp16 values.
    share = 3e-3 if variant.startswith("gemma") else 1e-4
    assert (llama_logits(path, ids) - expected).abs().max() < share * expected.abs().max()
    halves = llama_logits(file_of(quarry, "F16"), ids)
    assert (halves - expected).abs().amax(1).median() < 5e-3 * expected.abs().max()


@pytest.mark.parametrize(
    "variant",
    ["llama-biases-tied", "mixtral", "qwen3_next", "qwen3_5_moe", "gemma3_text", "phi3-short"],
)
def test_eval_scores_what_llama_cpp_runs(quarry, text, variant):
    windowless = (
        {"max_position_embeddings": 256, "sliding_window": None} if "phi3" in variant else {}
    )
    model = make_runnable(quarry.folder / "model", variant, **windowless)
    if "phi3" in variant:
        edit_json(model / "config.json", original_max_position_embeddings=256)
    plain = typed("Q4_0", "plain", quantize={"method": "rtn"})
    outputs = typed("Q4_0"), typed("Q4_1"), typed("Q4_K_M"), typed("F32"), plain
    kl = kl_by_name(export(quarry, model, *outputs, **with_data(text)))
    assert kl.pop("F32") < 1e-8
    assert kl["Q4_0"] < kl["plain"]
    windows = held_out(2, 64)
    for name, found in kl.items():
        logs = (llama_logits(file_of(quarry, name), ids).log_softmax(-1) for ids in windows)
        (expected,) = judge.compare([judge.predict(model, windows), logs], windows)
        # llama.cpp rounds activations to 8 bits too.
        assert found == pytest.approx(expected.kl, rel=0.2), name


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"num_hidden_layers": 9, "hidden_size": 256, "intermediate_size": 320}),
        ("mixtral", {"num_local_experts": 8, "hidden_size": 256, "tie_word_embeddings": True}),
        ("qwen3_5_text", {"hidden_size": 256}),
    ],
)
def test_untuned_files_have_llama_quantizes_types_and_bytes(quarry, variant, settings):
    model = make_runnable(quarry.folder / "model", variant, **settings)
    export(quarry, model, *map(typed, ["F32", "BF16", *QUANTIZED]))
    for kind in ["BF16", *QUANTIZED]:
        theirs = quarry.folder / f"{kind}.gguf"
        call("llama-quantize", file_of(quarry, "F32"), theirs, kind, 1)
        assert key_of(theirs, "general.file_type") == key_of(
            file_of(quarry, kind), "general.file_type"
        )
        expected, found = tensors_of(theirs), tensors_of(file_of(quarry, kind))
        assert found.keys() == expected.keys()
        for name, tensor in found.items():
            if name.endswith(("ssm_alpha.weight", "ssm_beta.weight")):
                assert tensor.tensor_type.name == "F32"
                continue
            assert tensor.tensor_type == expected[name].tensor_type, (kind, name)
            assert np.array_equal(tensor.data, expected[name].data), (kind, name)


def test_k_types_weigh_errors_as_llama_imatrix_does(quarry, text):
    model = make_runnable(
        quarry.folder / "model", "qwen3_5_moe_text", hidden_size=256, linear_num_value_heads=8
    )
    plain = typed("Q4_K_M", "plain", quantize={"method": "rtn"})
    report = export(
        quarry,
        model,
        typed("F32"),
        typed("Q4_K_M"),
        typed("Q6_K"),
        plain,
        **with_data(text) | {"eval": False},
    )
    assert not any(job.startswith("tune") and "Q6_K" in job for job in report["done"])
    ready, importance, theirs = (
        file_of(quarry, "F32"),
        quarry.folder / "i.gguf",
        quarry.folder / "q.gguf",
    )
    call(
        "llama-imatrix",
        "-m",
        ready,
        "-f",
        text,
        "-o",
        importance,
        "-c",
        64,
        "--chunks",
        16,
        "--no-ppl",
    )
    call("llama-quantize", "--imatrix", importance, ready, theirs, "Q4_K_M", 1)
    expected, found, unweighted = map(
        tensors_of, (theirs, file_of(quarry, "Q4_K_M"), file_of(quarry, "plain"))
    )
    names = [
        name
        for name in found
        if name.startswith("blk") and found[name].tensor_type.name not in ("F32", "Q8_0")
    ]
    assert any("exps" in name for name in names) and any("ssm_out" in name for name in names)
    for name in names:
        assert (found[name].data == expected[name].data).mean() > 0.9, name
        assert (unweighted[name].data == expected[name].data).mean() < 0.8, name


def test_tuned_codes_go_unchanged_into_each_type(quarry, text):
    model = make_variant(quarry.folder / "model", "qwen2")
    packed = {"format": "compressed_tensors", "quantize": {"group_size": 32}}
    skewed = packed | {"name": "skewed", "quantize": {"group_size": 32, "symmetric": False}}
    outputs = typed("Q4_0"), typed("Q4_1"), typed("Q8_0"), packed, skewed, typed("q8f32_1")
    export(quarry, model, *outputs, **with_data(text) | {"eval": False})
    assert quarry.plan()["tunings"] == [
        ["Q4_0", "compressed_tensors"],
        ["Q4_1", "skewed"],
        ["Q8_0", "q8f32_1"],
    ]
    others = {
        "Q4_0": judge.load(quarry.out / "compressed_tensors"),
        "Q4_1": judge.load(quarry.out / "skewed"),
        "Q8_0": mlc_judge.load(quarry.out / "q8f32_1", model),
    }
    for kind, other in others.items():
        tensors = tensors_of(file_of(quarry, kind))
        for ours, theirs in (("attn_k", "self_attn.k_proj"), ("ffn_down", "mlp.down_proj")):
            stored = tensors[f"blk.1.{ours}.weight"]
            assert stored.tensor_type.name == kind
            found = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
            expected = other.get_submodule(f"model.layers.1.{theirs}").weight
            # Q4_1 stores its least level in fp16.
            assert (found - expected).abs().max() <= (kind == "Q4_1") * 1e-3 * expected.abs().max()


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M"])
def test_skips_and_overrides_choose_types(quarry, tiny, text, kind):
    rules = {
        "skip": ["*.0.self_attn.o_proj"],
        "overrides": [
            {"layers": "*.down_proj", "scheme": "W8A16"},
            {"layers": "*.1.mlp.up_proj", "symmetric": False},
            {"layers": "lm_head", "scheme": "W4A16"},
        ],
    }
    export(quarry, tiny, typed(kind, quantize=rules), **with_data(text))
    types = {name: t.tensor_type.name for name, t in tensors_of(file_of(quarry, kind)).items()}
    planned = {layer["name"]: layer["type"] for layer in quarry.plan()["outputs"][0]["layers"]}
    for tensor, layer, expected in [
        ("blk.0.attn_output", "model.layers.0.self_attn.o_proj", "BF16"),
        ("blk.2.ffn_down", "model.layers.2.mlp.down_proj", "Q8_0"),
        ("blk.1.ffn_gate", "model.layers.1.mlp.gate_proj", "Q4_1"),
        ("output", "lm_head", "Q4_0"),
    ]:
        assert types[f"{tensor}.weight"] == planned[layer] == expected
    assert llama_logits(file_of(quarry, kind), draw_ids(8)).isfinite().all()


@pytest.mark.parametrize("variant", ["qwen3_5_text", "qwen3_5_moe"])
def test_the_mtp_head_is_one_more_block(quarry, text, variant):
    model = add_mtp(make_runnable(quarry.folder / "model", variant))
    outputs = typed("F32"), typed("Q4_0"), typed("Q6_K"), typed("F32", "short", mtp=False)
    report = export(quarry, model, *outputs, **with_data(text))
    assert [note for note in report["notes"] if "MTP" in note] == [
        "output 'short' leaves out the MTP head"
    ]
    assert tensors_of(file_of(quarry, "Q4_0"))["blk.3.attn_q.weight"].tensor_type.name == "Q4_0"
    assert not any(name.startswith("blk.3.") for name in tensors_of(file_of(quarry, "short")))
    ids = draw_ids(20)
    assert torch.equal(
        llama_logits(file_of(quarry, "F32"), ids), llama_logits(file_of(quarry, "short"), ids)
    )


def test_smollm2_tokenizes_chats_and_stops(quarry):
    export(quarry, judge.SMOLLM2, typed("Q8_0"))
    path = file_of(quarry, "Q8_0")
    assert_tokens_match(path, judge.smollm2(), [*MIXED, judge.wikitext("test")])
    question = "What is the capital of France?"
    answer = call(
        "llama-completion",
        "-m",
        path,
        "--jinja",
        "-cnv",
        "-st",
        "-p",
        question,
        "--temp",
        0,
        "-n",
        200,
    )
    assert "named SmolLM" in answer
    assert "Paris" in answer and answer.strip().endswith("[end of text]")


@pytest.mark.parametrize("style", ["qwen", "llama3", "phi4", "llama2", "metaspace", "gemma"])
def test_each_style_of_tokenizer(quarry, own_model, style):
    tokenizer(style, 256).save(str(own_model / "tokenizer.json"))
    export(quarry, own_model, typed("Q8_0"))
    # Without text that NFC changes, tokens that swallow spaces, or a leading space.
    texts = ["a" + text for text in (*MIXED[2:5], "😀 👍🏽", MIXED[9])]
    texts += ["", judge.wikitext("test")[3:50_000].replace("<unk>", "")]
    if style != "metaspace":
        texts.append("<|im_start|>user\nhi<s>there")
    assert_tokens_match(file_of(quarry, "Q8_0"), own_model, texts)


def test_an_added_token_without_a_row_is_left_out(quarry):
    rows = tokenizer("qwen").token_to_id("<new>")
    export(quarry, make_model(quarry.folder / "model", vocab_size=rows), typed("Q8_0"))
    assert key_of(file_of(quarry, "Q8_0"), "tokenizer.ggml.tokens")[-1] == "<|im_"


def test_the_template_and_the_stops_are_carried(quarry, own_model):
    (own_model / "chat_template.jinja").write_text("{{ 'é' }}<|im_start|>")
    (own_model / "tokenizer_config.json").write_text(
        '{"eos_token": "<pad>", "chat_template": "old"}'
    )
    (own_model / "generation_config.json").write_text('{"eos_token_id": [7, 1]}')
    (own_model / "LICENSE").write_text("terms")
    export(quarry, own_model, typed("F16"))
    path = file_of(quarry, "F16")
    assert key_of(path, "tokenizer.chat_template") == "{{ 'é' }}<|im_start|>"
    stops = [key_of(path, f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    assert stops == [tokenizer("qwen").token_to_id("<pad>"), 7, 1]
    assert (path.parent / "LICENSE").read_text() == "terms"


def test_a_file_in_pieces_is_delivered_as_any_other(quarry):
    model = make_model(quarry.folder / "model", vocab_size=140_001, num_hidden_layers=1)
    report = export(quarry, model, typed("Q8_0"))
    assert "export part 2/2 of the head of Q8_0" in report["done"]
    path = file_of(quarry, "Q8_0")
    ids = [5, 140_000, 70_001]
    expected = source_logits(model, ids)
    assert (llama_logits(path, ids) - expected).abs().max() < 0.05 * expected.abs().max()

    whole = path.read_bytes()
    path.touch()
    quarry.run()
    assert not (quarry.out / "edited").exists()
    path.write_bytes(whole[:-1] + b"!")
    quarry.run()
    assert path.read_bytes() == whole
    assert [own.read_bytes()[-1:] for own in (quarry.out / "edited").rglob("*.gguf")] == [b"!"]


@pytest.mark.parametrize(
    ("variant", "settings", "words"),
    [
        ("qwen3-biases", {}, "'attention_bias'"),
        ("qwen3_moe", {}, "experts in every block"),
        ("qwen3_moe", {"mlp_only_layers": []}, "'norm_topk_prob'"),
        ("qwen3_5_text", {}, "'linear_key_head_dim'"),
        (
            "gemma3_text",
            {"layer_types": ["full_attention"] + 2 * ["sliding_attention"]},
            "even intervals",
        ),
        ("qwen3_5_text", {"linear_value_head_dim": 16}, "would split tuned groups"),
        ("llama", {"vocab_size": 1000}, "the embedding has only 1000 rows"),
    ],
)
def test_the_plan_refuses_a_shape(quarry, variant, settings, words):
    assert_refused_unread(
        quarry, make_variant(quarry.folder / "model", variant, **settings), "gguf", words
    )


@pytest.mark.parametrize(
    ("style", "changes", "words"),
    [
        ("qwen", {"normalizer": normalizers.Lowercase()}, "Lowercase"),
        ("qwen", {"pre_tokenizer": pre_tokenizers.ByteLevel()}, "the pre_tokenizer"),
        ("qwen", {"pre_tokenizer": pre_tokenizers.Whitespace(), "normalizer": None}, "Whitespace"),
        ("llama2", {}, "<0xF0>"),
        (None, {}, "no tokenizer.json"),
    ],
)
def test_the_plan_refuses_a_tokenizer(quarry, own_model, style, changes, words):
    (own_model / "tokenizer.json").unlink()
    if style:
        changed = Tokenizer.from_str(tokenizer(style).to_str())
        for name, value in changes.items():
            setattr(changed, name, value)
        changed.save(str(own_model / "tokenizer.json"))
    assert_refused_unread(quarry, own_model, "gguf", words)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"type": "Q4_K"}, "Q4_K_M"),
        ({"quantize": {"scheme": "W3A16"}}, "no type for this scheme"),
        ({"type": "Q4_0", "quantize": {"group_size": 64}}, "remove its 'quantize.group_size'"),
        ({"type": "F16", "quantize": {"method": "rtn"}}, "would do nothing"),
        ({"quantize": {"overrides": [{"layers": "*.o_proj", "scheme": "W3A16"}]}}, "cannot hold"),
        ({"quantize": {"method": "imatrix"}}, "for gguf's K types"),
        ({"mtp": True}, "no MTP head"),
        ({"conv_template": "LM"}, "which is for format mlc"),
    ],
)
def test_the_plan_refuses_keys(quarry, tiny, keys, words):
    assert_refused_unread(quarry, tiny, {"format": "gguf"} | keys, words)
