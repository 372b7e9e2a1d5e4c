"""quantize.target: mixed precision for a budget."""

import fnmatch
import re

import pytest
from families import add_mtp, edit_tensors, make_variant
from harness import digests
from models import make_model

from bench import judge

ALL = [{"layers": "*", "scheme": "W4A16"}]


def schemes(output):
    return {choice["layers"]: choice["scheme"] for choice in output["budget"]["choices"]}


def test_bits_go_where_they_matter_and_the_choice_can_be_stated(quarry, recipe, own_model):
    # Block 1 then drowns what block 2 adds.
    edit_tensors(own_model, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].mul_(8))
    rules = {"skip": ["*.0.self_attn.o_proj"]}
    rules["overrides"] = [{"layers": "*.2.self_attn.k_proj", "scheme": "W2A16"}]
    recipe |= {"model": own_model, "quantize": rules | {"target": {"bits": 3.5}}}
    quarry.write(recipe)
    (guess,) = quarry.plan()["outputs"]
    assert not guess["budget"]["measured"] and guess["budget"]["bits"] <= 3.5
    assert "target, as a guess" in quarry("plan", quarry.recipe).stdout

    report = quarry.run()
    (output,) = report["outputs"]
    budget, made = output["budget"], digests(quarry.out / "auto_round")
    assert budget["measured"] and budget["bits"] == pytest.approx(3.5, rel=0.01)
    assert report["jobs"]["cached"] == 0 and "measure block 2 of the source" in report["done"]
    for choice in budget["choices"]:
        assert (choice["scheme"] == "W2A16") == (choice["block"] == 2)
    for layer in guess["layers"]:
        is_ruled = re.search(r"0.self_attn.o_proj|2.self_attn.[qkv]_proj", layer["name"])
        matches = [glob for glob in schemes(output) if fnmatch.fnmatch(layer["name"], glob)]
        assert len(matches) == (0 if is_ruled else 1)

    assert quarry.run()["jobs"]["executed"] == 0
    larger = quarry.run("--set", "quantize.target.bits=5")
    assert not [label for label in larger["done"] if label.startswith(("measure", "differ"))]
    assert larger["outputs"][0]["eval"]["kl"] < output["eval"]["kl"]

    rules["overrides"] += [{"layers": glob, "scheme": own} for glob, own in schemes(output).items()]
    quarry.write(recipe | {"quantize": rules})
    assert quarry.run()["jobs"]["executed"] == 0
    assert digests(quarry.out / "auto_round") == made


def test_each_output_meets_a_size_in_schemes_that_it_can_hold(quarry, recipe):
    # Deep, so that one layer's step is small, and with a side file that GGUF leaves out.
    model = make_model(quarry.folder / "model", num_hidden_layers=12)
    (model / "vocab.txt").write_text("word\n" * 20_000)
    outputs = ["auto_round", "compressed_tensors", "gptq", "onnx", "gguf"]
    outputs.append({"format": "awq", "quantize": {"target": {}}})
    quantize = {"method": "rtn", "target": {"size": "2MB", "samples": 4}}
    quarry.write(recipe | {"model": model, "quantize": quantize, "outputs": outputs, "eval": False})
    *others, gptq, onnx, gguf, awq = quarry.run()["outputs"]
    assert gptq["budget"]["schemes"] == ["W2A16", "W3A16", "W4A16", "W8A16"]
    assert "lm_head" in schemes(onnx) and "budget" not in awq
    sizes = {output["name"]: output["bytes"] for output in (*others, gptq, onnx, gguf)}
    assert all(0.99 * 2e6 < size <= 2e6 for size in sizes.values()), sizes
    for output in (onnx, gguf):
        assert set(schemes(output).values()) == {"W4A16", "W8A16"}


def test_experts_share_schemes_as_their_loader_needs(quarry, recipe, tmp_path):
    model = add_mtp(make_variant(tmp_path / "model", "qwen3_5_moe_text"))
    quantize = {"method": "gptq", "group_size": 32, "target": {"bits": 4, "samples": 4}}
    outputs = ["auto_round", "compressed_tensors"]
    quarry.write(recipe | {"model": model, "quantize": quantize, "outputs": outputs, "eval": False})
    free, tied = (schemes(output) for output in quarry.run()["outputs"])
    experts = [f"model.layers.{block}.mlp.experts.*" for block in range(3)]
    assert len({tied[glob] for glob in experts}) == 1 < len({free[glob] for glob in experts})
    assert free["mtp.layers.0.mlp.experts.*"] == free[experts[-1]]
    judge.load(quarry.out / "compressed_tensors")


@pytest.mark.parametrize(
    ("target", "output", "message"),
    [
        ({"bits": 2}, "gptq", "from 2.125 bits in W2A16 to 8.125 bits in W8A16"),
        ({"bits": 9}, "gguf", "from 4.5 bits in W4A16 to 8.5 bits in W8A16"),
        ({"size": "14GB"}, "gptq", "MB in W8A16"),
        ({"size": "14B"}, "gptq", "such as 14GB"),
        ({"bits": 4, "size": "1MB"}, "gptq", "either 'bits' or 'size'"),
        ({"bits": 4, "schemes": ["W5A16"]}, "gptq", "unknown scheme"),
        ({"bits": 4.2}, "awq", "has only W4A16"),
        ({"bits": 4.6}, "mlc", "two schemes"),
        ({"bits": 5}, {"format": "gguf", "type": "Q4_K_M"}, "has its own mix"),
        ({"bits": 4}, {"format": "gptq", "quantize": {"overrides": ALL}}, "nothing to choose"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused(quarry, recipe, target, output, message):
    quarry.write(recipe | {"quantize": {"target": target}, "outputs": [output]})
    assert message in quarry.refusal(command="plan")
