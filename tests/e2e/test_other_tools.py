"""`quarry eval` on models that other tools wrote, against those tools' own loaders."""

import json
import shutil

import gguf
import peers
import pytest
import torch
from families import edit_tensors
from harness import Quarry, edit_json
from models import make_model
from scores import held_out, kl_by_name, process_for, score_apart
from tables import export, typed
from test_gguf import call, file_of, tensors_of

from bench import judge, mlc_judge

TOKENIZER = {"tokenizer_class": "TokenizersBackend", "eos_token": "<s>"}
FP8 = {"num_bits": 8, "type": "float"}
FP4 = {"num_bits": 4, "type": "float"}
POWERS = {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
SHARED = {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}


def make_source(folder, **settings):
    # Groups of 128 leave a short one, and could be taken for two of 96.
    model = make_model(folder, hidden_size=192, num_hidden_layers=2, **settings)
    (model / "tokenizer_config.json").write_text(json.dumps(TOKENIZER))
    return model


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_source(tmp_path_factory.mktemp("source"))


@pytest.fixture
def evaluate(quarry, text):
    def run(source, *folders, status=0):
        settings = "--set", f"data={text}", "--set", "samples=4", "--set", "tokens=64"
        result = quarry("eval", *folders, "--source", source, *settings, "--json", status=status)
        return result.stderr if status else list(kl_by_name(json.loads(result.stdout)).values())

    return run


def kl_of(source, model):
    windows = held_out(4, 64, skipped=0)
    return judge.compare([judge.predict(own, windows) for own in (source, model)], windows)[0].kl


def assert_scored_as_loaded(evaluate, source, folders):
    expected = [score_apart(source, own, held_out(4, 64, skipped=0)).kl for own in folders]
    assert evaluate(source, *folders) == pytest.approx(expected, rel=0.005)


def write_all(process, tool, source, folder, variants):
    return [
        process_for(process).submit(tool, source, folder / str(i), **own).result(300)
        for i, own in enumerate(variants)
    ]


def test_auto_round_in_each_format_that_it_exports(evaluate, source, tmp_path):
    variants = [
        {"format": "auto_round", "sym": False, "group_size": 64},
        {"format": "auto_round", "sym": False, "bits": 2, "group_size": 32},
        {"format": "auto_round", "group_size": 64, "quant_lm_head": True},
        {"format": "auto_round:gptqmodel", "sym": False, "group_size": 64},
        {"format": "auto_gptq", "bits": 8, "group_size": -1},
        {"format": "auto_awq", "sym": False, "group_size": 64},
        {"format": "llm_compressor", "group_size": 64},
    ]
    folders = write_all("auto-round", peers.auto_round, source, tmp_path, variants)
    assert_scored_as_loaded(evaluate, source, folders)


def test_gptqmodel(evaluate, own_model, tmp_path):
    # Rows without a negative weight have the zero point that the first GPTQ format wraps around.
    edit_tensors(own_model, lambda own: own["model.layers.0.mlp.up_proj.weight"][::3].abs_())
    (own_model / "tokenizer_config.json").write_text(json.dumps(TOKENIZER))
    variants = [
        {"bits": 4, "group_size": 32, "desc_act": True, "sym": False},
        {"bits": 3, "group_size": 64, "sym": False},
        {"bits": 8, "group_size": 64, "sym": False, "format": "gptq_v2"},
        {"bits": 4, "group_size": 32, "sym": False, "quant_method": "awq", "format": "gemm"},
    ]
    folders = write_all("gptqmodel's writer", peers.gptqmodel, own_model, tmp_path, variants)
    assert_scored_as_loaded(evaluate, own_model, folders)


def test_compressed_tensors(evaluate, source, tmp_path):
    integers = {"format": "int-quantized"}
    variants = [
        {"weights": {"num_bits": 3, "group_size": 64, "symmetric": False}},
        {"weights": {"num_bits": 4, "strategy": "channel", "symmetric": False}},
        {"weights": {"num_bits": 8, "strategy": "tensor"}},
        {"weights": {"num_bits": 8, "strategy": "channel", "symmetric": False}} | integers,
        {"weights": FP8 | {"strategy": "tensor"}},
        {"weights": FP8 | {"strategy": "block", "block_structure": [128, 128]}},
        {"weights": FP8 | POWERS},
        {"weights": FP4 | POWERS},
        {"weights": FP4 | SHARED | {"strategy": "tensor_group", "group_size": 16}},
    ]
    folders = write_all("transformers", peers.compressed_tensors, source, tmp_path, variants)
    assert_scored_as_loaded(evaluate, source, folders)


@pytest.mark.parametrize("kind", ["q4f16_1", "q4f32_1"])
def test_a_cache_that_tvm_wrote(evaluate, source, tmp_path, kind):
    folder = peers.mlc(source, tmp_path / kind, kind)
    expected = kl_of(source, mlc_judge.load(folder, source))
    assert evaluate(source, folder) == pytest.approx([expected], rel=1e-3)


def test_llama_quantize_and_split_files(quarry, evaluate, tmp_path):
    source = make_model(tmp_path / "model", hidden_size=256, num_hidden_layers=2)
    export(quarry, source, typed("F32"))
    kinds = ["Q8_0", "Q4_0", "Q5_1", "Q3_K_M", "IQ4_XS", "Q6_K", "Q5_K_M", "Q4_K_M"]
    for kind in kinds:
        (tmp_path / kind).mkdir()
        call("llama-quantize", file_of(quarry, "F32"), tmp_path / kind / "model.gguf", kind, 1)
    whole, split = tmp_path / kinds[-1] / "model.gguf", tmp_path / "split"
    split.mkdir()
    call("llama-gguf-split", "--split-max-tensors", 8, whole, split / "model")
    *found, joined = evaluate(source, *(tmp_path / kind for kind in kinds), split)
    assert found == pytest.approx([kl_of(source, tmp_path / kind) for kind in kinds], rel=1e-3)
    assert joined == found[-1]
    assert "one of several parts" in evaluate(source, min(split.iterdir()), status=2)


def test_a_head_that_only_one_side_stores(quarry, evaluate, tmp_path):
    tied = make_source(tmp_path / "tied", tie_word_embeddings=True)
    twice = shutil.copytree(tied, tmp_path / "twice")
    head = {"lm_head.weight": judge.load(tied).lm_head.weight.detach().bfloat16()}
    edit_tensors(twice, lambda tensors: tensors.update(head))
    other = Quarry(tmp_path / "other")
    export(quarry, tied, "gptq", typed("Q4_0"), typed("q4f16_1"))
    export(other, twice, typed("F32"))
    without = [quarry.out / name for name in ("gptq", "Q4_0", "q4f16_1")]
    assert evaluate(twice, *without) == evaluate(tied, *without)

    file = tmp_path / "with.gguf"
    call("llama-quantize", "--output-tensor-type", "q4_0", file_of(other, "F32"), file, "Q8_0", 1)
    assert tensors_of(file)["output.weight"].tensor_type == gguf.GGMLQuantizationType.Q4_0
    assert evaluate(tied, file) == evaluate(twice, file)


def test_a_refusal_names_its_cause(quarry, evaluate, source, tmp_path):
    export(quarry, source, "auto_round", "gptq", "awq", "compressed_tensors", "onnx", "mlc")

    def refusal(name, **changes):
        file = quarry.out / name / "config.json"
        config = json.loads(file.read_text())["quantization_config"]
        edit_json(file, quantization_config=config | changes)
        message = evaluate(source, file.parent, status=2)
        edit_json(file, quantization_config=config)
        return message

    assert "gptq packing 'marlin'" in refusal("gptq", checkpoint_format="marlin")
    assert "quant_method is 'bitsandbytes'" in refusal("gptq", quant_method="bitsandbytes")
    assert "awq packing 'gemv'" in refusal("awq", version="GEMV")
    assert "data type 'mx_fp'" in refusal("auto_round", data_type="mx_fp")
    assert "no transforms" in refusal("compressed_tensors", transform_config={"config_groups": 1})
    assert "a rotation, and" in refusal("gptq", rotation="hadamard")
    assert "a rotation_config, and" in refusal("auto_round", rotation_config={"block_size": 32})
    seven = {"a": {"weights": {"num_bits": 7}}}
    assert "7 bits" in refusal("compressed_tensors", config_groups=seven)
    edit_tensors(quarry.out / "gptq", lambda own: own.pop("model.layers.1.mlp.up_proj.qzeros"))
    assert "lacks model.layers.1.mlp.up_proj.qzeros" in refusal("gptq")
    edit_json(quarry.out / "mlc/mlc-chat-config.json", quantization="q4f16_0")
    assert "mlc type 'q4f16_0'" in evaluate(source, quarry.out / "mlc", status=2)
    (quarry.out / "onnx/model.onnx").rename(quarry.out / "onnx/llama.onnx")
    assert "lacks model.onnx" in evaluate(source, quarry.out / "onnx", status=2)

    variants = [
        {"weights": {"num_bits": 6, "group_size": 32}},
        {"weights": {"num_bits": 4, "group_size": 32}, "targets": ["Linear", "Embedding"]},
    ]
    odd, embedded = write_all("transformers", peers.compressed_tensors, source, tmp_path, variants)
    assert "2, 3, 4 or 8 bits" in evaluate(source, odd, status=2)
    assert "embedding is quantized" in evaluate(source, embedded, status=2)
