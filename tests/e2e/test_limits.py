"""Input past a stated limit is refused within a cap on memory and on processor time."""

import os
import struct

import pytest
from models import make_model

DEEP = "[" * 200_000 + "]" * 200_000


@pytest.fixture
def capped(quarry, recipe, own_model):
    quarry.under = ("prlimit", "--data=1500000000", "--cpu=60")
    quarry.write(recipe | {"model": own_model, "outputs": ["auto_round"]})
    return quarry


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("#" * (1 << 20), "1 MiB"),
        (f"outputs: {DEEP}", "nested"),
        ("outputs:\n- &a {format: gptq, quantize: {skip: [" + "x," * 999 + "]}}" + "\n- *a" * 999,
         "100000 values"),
    ],
    ids=["size", "nesting", "aliases"],
)  # fmt: skip
def test_recipes(capped, tiny, content, words):
    capped.recipe.write_text(f"model: {tiny}\n{content}")
    assert words in capped.refusal()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_side_files(capped, own_model, name):
    path = own_model / name
    text = path.read_text() if path.exists() else '{"a": 1}'
    path.write_text(f'{{"chat_template": {DEEP}, {text[1:]}')
    assert f"{name} is nested over 64 deep" in capped.refusal("--set", "outputs=gguf")
    os.truncate(path, 1 << 34)
    assert f"{name} is larger than" in capped.refusal()


def test_safetensors_headers(capped, own_model):
    path = own_model / "model.safetensors"
    header = f'{{"a": {{"data_offsets": [0, 0], "dtype": "F32", "shape": {DEEP}}}}}'.encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    assert "nested over 64 deep" in capped.refusal()
    path.write_bytes(struct.pack("<Q", 1 << 33))
    os.truncate(path, 1 << 34)
    assert "header" in capped.refusal()


def test_lines_of_data(capped, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(f'{{"text": {DEEP}}}\n')
    assert "line 1 is nested" in capped.refusal("--set", f"calibration.data={path}")
    path.write_text('{"text": "')
    os.truncate(path, 1 << 29)
    assert "over 268 MB" in capped.refusal("--set", f"calibration.data={path}")


def test_jobs(capped, tmp_path):
    model = make_model(tmp_path / "deep", num_hidden_layers=64, hidden_size=32)
    outputs = [
        {"format": "gptq", "name": f"o{steps}", "quantize": {"iterations": steps}}
        for steps in range(1, 1000)
    ]
    capped.write({"model": model, "outputs": outputs})
    assert "over 250000 jobs" in capped.refusal(command="plan")
