"""ONNX outputs in ONNX Runtime and onnxruntime-genai, against transformers."""

import json
import shutil
from pathlib import Path

import onnx
import onnxruntime_genai as genai
import pytest
import torch
from families import FAMILIES, add_mtp, draft_logits, edit_tensors, make_variant
from harness import QUARRY, Quarry, digests, edit_json, finished_jobs, wait_for
from models import MIXED, VOCABULARY, tokenizer
from safetensors.torch import load_file
from scores import kl_by_name
from tokenizers import Tokenizer

from bench import judge
from bench.onnx_judge import Session, generate
from bench.shapes import write_shape

VARIANTS = [*FAMILIES, "llama-3", "llama-biases-tied", "qwen2-windows", "qwen3", "qwen3_5_text"]
VARIANTS += ["gemma3_text", "phi3-short"]
FLOAT = {"format": "onnx", "name": "float", "precision": "fp32"}


def export(quarry, model, *outputs, **keys):
    quarry.write(
        {"model": model, "quantize": {"method": "rtn"}, "outputs": outputs, "eval": False} | keys
    )
    return quarry.run()


def onnx_output(name, quantize=None, **keys):
    return {"format": "onnx", "name": name} | keys | ({"quantize": quantize} if quantize else {})


def draw_ids(*shape):
    return torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))


def assert_close(found, expected, share=1e-4):
    assert (found - expected).abs().max() < share * expected.abs().max()


def in_steps(session, ids):
    """A prompt, and then token by token."""
    session.reset()
    return torch.cat([session(own) for own in ids.split([ids.shape[1] - 6, *[1] * 6], 1)], 1)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.inference_mode()
def test_each_family_in_float_and_quantized(quarry, text, variant):
    folder = make_variant(quarry.folder / "model", variant)
    exact = {"accuracy_level": 0, "shared_embeddings": False}
    report = export(
        quarry,
        folder,
        FLOAT,
        onnx_output("cuda", provider="cuda", precision="fp32"),
        onnx_output("graph", **exact),
        onnx_output("weights", provider="webgpu", activations="fp32", **exact),
        {
            "format": "auto_round",
            "quantize": {"overrides": {"layers": "lm_head", "scheme": "W4A16"}},
        },
        quantize={"method": "gptq", "group_size": 32},
        calibration={"data": text, "samples": 8, "tokens": 64},
        eval={"samples": 2},
    )

    model = judge.load(folder)
    for name in ("float", "cuda"):
        session = Session(quarry.out / name / "model.onnx")
        # Phi-3 changes its RoPE between these lengths.
        for ids in (draw_ids(2, 40), draw_ids(1, 220)):
            assert_close(in_steps(session, ids), model(ids).logits)
    ids = draw_ids(1, 30)
    expected = model.generate(ids, max_new_tokens=12, do_sample=False)[0, 30:].tolist()
    found = generate(genai.Model(str(quarry.out / "float")), ids[0].tolist(), 12)
    assert found == [token for token in expected if token != 1]

    kl = kl_by_name(report)
    assert abs(kl["float"]) < 1e-5 and abs(kl["cuda"]) < 1e-5
    assert kl["graph"] == pytest.approx(kl["auto_round"], rel=1e-3)
    assert kl["weights"] == pytest.approx(kl["auto_round"], rel=1e-4)
    scored = [output["eval"]["scored"] for output in report["outputs"]]
    assert scored == ["graph", "weights", "graph", "weights", "weights"]
    assert all(" of graph" in job for job in report["done"] if job.startswith("tune"))
    for planned, written in zip(quarry.plan()["outputs"][:4], report["outputs"], strict=False):
        assert planned["bytes"] == pytest.approx(written["bytes"], rel=0.02)


@pytest.mark.parametrize("variant", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_graph_computes_with_the_weights_of_every_grid(quarry, text, variant):
    # Three groups to a row leave half a byte after each row's zero points.
    folder = make_variant(
        quarry.folder / "model", variant, hidden_size=96, tie_word_embeddings=True
    )
    grids = {
        "asymmetric": {"symmetric": False, "method": "kquant"},
        "int8": {"scheme": "W8A16", "method": "kquant"},
        "asymmetric-int8": {"scheme": "W8A16", "symmetric": False},
        "small-groups": {"group_size": 16},
        "mixed": {"skip": "lm_head", "overrides": {"layers": "*.down_proj", "scheme": "W8A16"}},
    }
    outputs = [onnx_output(name, grid, accuracy_level=0) for name, grid in grids.items()]
    by_graph = export(quarry, folder, *outputs, eval={"data": text, "samples": 2, "tokens": 64})

    # A build without a runtime beside it.
    bare = Quarry(quarry.folder / "bare")
    bare.program = shutil.copytree(QUARRY.parent, bare.folder / "bin") / "quarry"
    by_weights = export(bare, folder, *outputs, eval={"data": text, "samples": 2, "tokens": 64})
    for name, kl in kl_by_name(by_weights).items():
        # For 8-bit experts the runtime rounds activations to bytes, at any accuracy level.
        share = 0.3 if "moe" in variant and "int8" in name else 5e-3
        assert kl_by_name(by_graph)[name] == pytest.approx(kl, rel=share)
    assert {output["eval"]["scored"] for output in by_weights["outputs"]} == {"weights"}
    assert any("has no ONNX Runtime" in note for note in by_weights["notes"])
    bare.program = QUARRY
    assert bare.run()["outputs"] == by_graph["outputs"]
    for name in grids:
        graph = onnx.load(quarry.out / name / "model.onnx", load_external_data=False).graph
        large = [t.name for t in graph.initializer if VOCABULARY in t.dims]
        assert large and all(name.startswith("lm_head.") for name in large)


def test_a_named_runtime_that_is_none(quarry, tiny, text):
    quarry.env["QUARRY_ONNXRUNTIME"] = str(text)
    quarry.write({"model": tiny, "outputs": [FLOAT], "eval": {"data": text, "samples": 1}})
    assert "cannot load ONNX Runtime" in quarry.refusal()


def test_a_runtime_that_is_too_old_leaves_the_weights_to_score(quarry, text):
    toolchain = Path(shutil.which("cmake")).parent.parent
    quarry.env["QUARRY_ONNXRUNTIME"] = str(toolchain / "lib/libonnxruntime.so")
    model = make_variant(quarry.folder / "model", "qwen3_5_text")
    report = export(quarry, model, FLOAT, eval={"data": text, "samples": 1})
    assert report["outputs"][0]["eval"]["scored"] == "weights"
    assert any("1.24.2 is too old" in note for note in report["notes"])


def test_smollm2_chats_and_stops(quarry):
    export(quarry, judge.smollm2(), onnx_output("onnx", precision="int8"))
    model = genai.Model(str(quarry.out / "onnx"))
    own = genai.Tokenizer(model)
    question = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
    prompt = own.apply_chat_template(json.dumps(question), add_generation_prompt=True)
    ids = own.encode(prompt).tolist()
    assert ids == Tokenizer.from_file(str(judge.smollm2() / "tokenizer.json")).encode(prompt).ids
    answer = generate(model, ids, 200)
    assert "Paris" in own.decode(answer) and len(answer) < 200


@pytest.mark.parametrize("style", ["qwen", "llama3", "phi4", "llama2", "gemma"])
def test_the_runtime_reads_the_tokenizer_as_it_is(quarry, own_model, style):
    tokenizer(style).save(str(own_model / "tokenizer.json"))
    export(quarry, own_model, FLOAT)
    own = genai.Tokenizer(genai.Model(str(quarry.out / "float")))
    # Whatever the file says, it parts SentencePiece's text at digits and punctuation.
    parted = style in ("llama2", "gemma")
    for words in ["Hello there wide world"] if parted else ["Hello, it's 12345.", MIXED[3]]:
        assert (
            own.encode(words).tolist()
            == tokenizer(style).encode(words, add_special_tokens=False).ids
        )


def test_a_chat_stops_where_its_template_ends_a_turn(quarry, own_model):
    made = Tokenizer.from_file(str(own_model / "tokenizer.json"))
    made.add_special_tokens(["<end_of_turn>", "<|end|>"])
    made.save(str(own_model / "tokenizer.json"))
    keys = {"eos_token": {"content": "<pad>"}, "model_max_length": 1e30}
    keys["chat_template"] = [
        {"name": "default", "template": "{{ messages[0].content }}<end_of_turn>"}
    ]
    (own_model / "tokenizer_config.json").write_text(json.dumps(keys))
    edit_json(own_model / "generation_config.json", eos_token_id=[7, 8], temperature=0.5)
    export(quarry, own_model, FLOAT)
    config = json.loads((quarry.out / "float/genai_config.json").read_text())
    ends = [made.token_to_id("<end_of_turn>"), made.token_to_id("<pad>"), 7, 8]
    assert (config["model"]["eos_token_id"], config["search"]["temperature"]) == (ends, 0.5)
    own = genai.Tokenizer(genai.Model(str(quarry.out / "float")))
    assert own.apply_chat_template('[{"role": "user", "content": "Hi"}]') == "Hi<end_of_turn>"


def draft_model(folder):
    """The head as a model of its own, which is how the runtime's MtpGenerator takes it."""
    config = json.loads((folder / "genai_config.json").read_text())
    mtp = config["model"].pop("mtp")
    own = ("filename", "num_hidden_layers", "inputs", "outputs")
    config["model"]["decoder"] |= {key: mtp[key] for key in own}
    copy = shutil.copytree(folder, folder.with_name(folder.name + "-draft"))
    (copy / "genai_config.json").write_text(json.dumps(config))
    return genai.Model(str(copy))


@pytest.mark.parametrize("variant", ["qwen3_5_text", "qwen3_5_moe"])
@torch.inference_mode()
def test_the_mtp_head_drafts_and_shares_the_ends(quarry, text, variant):
    folder = add_mtp(make_variant(quarry.folder / "model", variant))
    int8 = onnx_output("int8", precision="int8", accuracy_level=0)
    report = export(
        quarry,
        folder,
        FLOAT,
        int8,
        onnx_output("without", precision="int8", mtp=False),
        quantize={"method": "gptq"},
        calibration={"data": text, "samples": 8, "tokens": 64},
    )
    assert sum(job.startswith("tune the head") for job in report["done"]) == 1
    assert "output 'without' leaves out the MTP head" in report["notes"]
    assert not (quarry.out / "without/mtp.onnx").exists()

    ids = draw_ids(1, 40)
    mtp = {k: v for k, v in load_file(folder / "model.safetensors").items() if k.startswith("mtp.")}
    expected = draft_logits(judge.load(folder), folder, mtp, ids)
    for name in ("float", "int8"):
        out = quarry.out / name
        main, head = Session(out / "model.onnx"), Session(out / "mtp.onnx")
        main(ids)
        hidden = torch.from_numpy(main.outputs["hidden_states"])
        steps = [
            head(ids[:, a + 1 : b + 1], hidden_states=hidden[:, a:b])
            for a, b in ((0, 38), (38, 39))
        ]
        errors = (torch.cat(steps, 1) - expected).norm(dim=-1) / expected.norm(dim=-1)
        # Rounding may send a token to another expert.
        assert errors.max() < 1e-4 if name == "float" else errors.median() < 0.1

        graph = onnx.load(out / "mtp.onnx", load_external_data=False).graph
        homes = {t.external_data[0].value for t in graph.initializer if VOCABULARY in t.dims}
        assert homes == {"model.onnx.data"}

        assert generate(genai.Model(str(out)), ids[0].tolist(), 2)
        draft = draft_model(out)
        drafting = genai.Generator(draft, genai.GeneratorParams(draft))
        drafting.set_hidden_states(hidden[:, :38].numpy())
        drafting.append_tokens(ids[0, 1:39].tolist())
        assert_close(torch.from_numpy(drafting.get_output("logits")), steps[0])


def test_the_runtime_decodes_with_drafts(quarry):
    """Its MtpGenerator takes no fp32 logits on a CPU, so another provider's graph runs there."""
    folder = add_mtp(make_variant(quarry.folder / "model", "qwen3_5_text"))
    export(quarry, folder, onnx_output("onnx", provider="dml", precision="fp16"))
    out = quarry.out / "onnx"
    config = json.loads((out / "genai_config.json").read_text())
    assert config["model"]["decoder"].pop("shared_initializers")
    config["model"]["decoder"]["session_options"]["provider_options"] = []
    (out / "genai_config.json").write_text(json.dumps(config))

    model, prompt = genai.Model(str(out)), draw_ids(20).tolist()
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=30, do_sample=False)
    drafting = genai.MtpGenerator(model, draft_model(out), parameters)
    drafting.append_tokens(prompt)
    while not drafting.is_done():
        drafting.generate_next_token()
    assert drafting.get_sequence().tolist()[20:26] == generate(model, prompt, 6)


@torch.inference_mode()
def test_the_ends_can_be_left_out(quarry, tiny, text):
    outputs = [FLOAT | {"name": "body", "embeddings": False, "head": False}]
    outputs += [FLOAT | {"hidden_states": True}, onnx_output("headless", head=False), "auto_round"]
    report = export(quarry, tiny, *outputs, eval={"data": text, "samples": 2, "tokens": 64})
    kl = kl_by_name(report)
    assert abs(kl["body"]) < 1e-5 and kl["headless"] == pytest.approx(kl["auto_round"], rel=1e-4)

    decoder, ids = judge.load(tiny).model, draw_ids(1, 20)
    for name in ("body", "float"):
        session = Session(quarry.out / name / "model.onnx")
        session(ids, inputs_embeds=decoder.embed_tokens(ids))
        assert_close(torch.from_numpy(session.outputs["hidden_states"]), decoder(ids)[0])
        assert ("logits" in session.outputs) == (name == "float")


def test_layers_are_excluded_by_their_nodes_names(quarry, tiny):
    nodes = ["/model/layers.1/attn/qkv_proj/MatMul", "/model/layers.2/mlp/down_proj/MatMul"]
    nodes += ["/lm_head/MatMul"]
    export(quarry, tiny, onnx_output("onnx", {"skip": nodes}))
    graph = onnx.load(quarry.out / "onnx/model.onnx").graph
    assert [node.name for node in graph.node if node.op_type == "MatMul"] == nodes


def test_the_builders_names_for_float_layers_are_known(quarry):
    nodes = ["linear_attn/a_proj", "linear_attn/b_proj", "moe/router", "shared_expert_gate"]
    skip = [f"/model/layers.0/{node}/MatMul" for node in nodes] + ["/model/mtp/fc/MatMul"]
    model = add_mtp(make_variant(quarry.folder / "model", "qwen3_5_moe"))
    quarry.write({"model": model, "outputs": [onnx_output("onnx", {"skip": skip})]})
    assert (
        sum(layer["reason"].startswith("skip") for layer in quarry.plan()["outputs"][0]["layers"])
        == 4
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"precision": "fp16"}, "provider cpu does not take fp16; use precision int4"),
        ({"provider": "dml", "quantize": {"scheme": "W8A16"}}, "dml does not take int8"),
        ({"provider": "NvTensorRtRtx"}, "trt-rtx does not take int4"),
        ({"provider": "cdua"}, "unknown provider"),
        ({"precision": "q4"}, "unknown precision"),
        ({"activations": "bf16"}, "cannot have 'bf16' activations on cpu"),
        ({"quantize": {"scheme": "W3A16"}}, "use W4A16 or W8A16"),
        ({"precision": "int4", "quantize": {"scheme": "W8A16"}}, "give only one"),
        ({"precision": "fp32", "quantize": {"group_size": 32}}, "would do nothing"),
        ({"accuracy_level": 5}, "from 0 to 4"),
        ({"mtp": True}, "no MTP head"),
        ({"shared_embeddings": True}, "a tied head"),
        ({"head": False, "hidden_states": False}, "needs its hidden states"),
        ({"format": "gptq", "provider": "cpu"}, "takes no key 'provider'"),
        ({"quantize": {"method": "kquant", "scheme": "FP8"}}, "for integer schemes"),
    ],
)
def test_the_plan_refuses(quarry, tiny, keys, words):
    quarry.write({"model": tiny, "outputs": [{"format": "onnx"} | keys]})
    assert words in quarry.refusal(command="plan")


@pytest.mark.parametrize("layer", ["mlp.down_proj", "mlp.up_proj", "self_attn.v_proj"])
def test_activations_beyond_fp16_are_refused_before_tuning(quarry, own_model, recipe, layer):
    edit_tensors(own_model, lambda tensors: tensors[f"model.layers.2.{layer}.weight"].mul_(6e4))
    quarry.write(recipe | {"model": own_model, "outputs": [onnx_output("onnx", provider="cuda")]})
    message = quarry.refusal()
    assert "activations of block 2 reach" in message and "'activations: bf16'" in message
    report = quarry.run("--set=outputs.0.activations=bf16", "--set=quantize.method=rtn")
    assert 0 < kl_by_name(report)["onnx"] < 1


@torch.inference_mode()
def test_gemmas_residual_stream_may_pass_fp16(quarry):
    folder = make_variant(quarry.folder / "model", "gemma3_text")
    for block in range(3):
        name = f"model.layers.{block}.post_feedforward_layernorm.weight"
        edit_tensors(folder, lambda tensors, name=name: tensors[name].fill_(6e4))
    export(quarry, folder, onnx_output("onnx", provider="dml", precision="fp16"))
    ids = draw_ids(1, 20)
    expected = judge.load(folder)(ids, output_hidden_states=True)
    assert expected.hidden_states[2].abs().max() > 65504
    assert_close(Session(quarry.out / "onnx/model.onnx")(ids), expected.logits, 0.03)


def test_a_kill_during_export_changes_no_byte(quarry):
    shape = {"num_hidden_layers": 8, "vocab_size": 8192, "max_position_embeddings": 4096}
    model = write_shape(quarry.folder / "model", "0.8b", **shape)
    whole = Quarry(quarry.folder / "whole")
    export(whole, model, "onnx", quantize={"method": "kquant"})

    def finished():
        return [job for run in quarry.started for job in finished_jobs(run.log.read_text())]

    shutil.copy(whole.recipe, quarry.recipe)
    for exports in (1, 5):
        run = quarry.start("run", quarry.recipe, "--out", quarry.out)
        wait_for(
            lambda exports=exports: sum(job.startswith("export") for job in finished()) >= exports
        )
        run.kill()
        assert run.wait() < 0 and not (quarry.out / "onnx").exists()
    done = finished()
    done += quarry.run()["done"]
    assert len(done) == len(set(done))
    assert digests(quarry.out / "onnx") == digests(whole.out / "onnx")


def test_over_two_gigabytes(quarry):
    shape = {"num_hidden_layers": 4, "vocab_size": 480_000, "tie_word_embeddings": True}
    model = write_shape(quarry.folder / "model", "0.8b", **shape)
    export(quarry, model, FLOAT)
    assert (quarry.out / "float/model.onnx.data").stat().st_size > 2**31 + 2**27
    ids = draw_ids(1, 4)
    with torch.inference_mode():
        assert_close(Session(quarry.out / "float/model.onnx")(ids), judge.load(model)(ids).logits)
    shutil.rmtree(quarry.folder)
