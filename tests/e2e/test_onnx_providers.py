"""Graphs for providers that cannot run here: against the Python builder's, the ONNX checker, and
what the CPU makes of them."""

import json

import onnx
import pytest
import torch
from families import add_mtp, edit_tensors, fuse_experts, longrope, make_variant
from harness import edit_json
from models import VOCABULARY
from scores import process_for

from bench import judge
from bench.onnx_judge import Session

TARGETS = [
    ("cuda", "int4"),
    ("cuda", "bf16"),
    ("dml", "fp16"),
    ("webgpu", "int8"),
    ("trt-rtx", "fp16"),
]


def build(model, out, provider, precision):
    from onnxruntime_genai.models import builder
    from transformers import Gemma3TextConfig

    Gemma3TextConfig.rope_local_base_freq = 1e4  # It expects an older transformers.

    words = ["hf_token=false", "fuse_mlp_gate_up=true", "qmoe_weights_prepacked=0"]
    paths = [str(model), str(out), precision, provider, str(out.parent / "cache")]
    builder.create_model(None, *paths, **builder.parse_extra_options(None, *paths, words))


def builder(*words):
    """It changes the process that it runs in."""
    process_for("builder").submit(build, *words).result(120)


@pytest.fixture(scope="module", autouse=True)
def rms_norm_schema():
    """ONNX Runtime has put this operator of its own in the standard's domain."""
    schema = onnx.defs.OpSchema
    ports = [schema.FormalParameter(name, "T") for name in ("x", "scale", "y")]
    kinds = {"epsilon": "FLOAT", "axis": "INT", "stash_type": "INT"}
    made = schema(
        "SimplifiedLayerNormalization",
        "",
        1,
        inputs=ports[:2],
        outputs=ports[2:],
        type_constraints=[("T", ["tensor(float)", "tensor(float16)", "tensor(bfloat16)"], "")],
        attributes=[schema.Attribute(k, getattr(schema.AttrType, v)) for k, v in kinds.items()],
    )
    onnx.defs.register_schema(made)
    yield
    onnx.defs.deregister_schema(made.name, 1, "")


def describe(path):
    graph = onnx.load(path, load_external_data=False).graph
    ports = {port.name: port.type.tensor_type.elem_type for port in [*graph.input, *graph.output]}
    return {node.op_type for node in graph.node}, ports


@pytest.mark.parametrize(
    "variant", ["llama", "qwen3", "phi3", "gemma3_text", "qwen3_5", "qwen3_5_moe"]
)
@torch.inference_mode()
def test_graphs_are_like_the_builders(quarry, variant):
    model = make_variant(
        quarry.folder / "model", variant, **longrope(16, 30) if variant == "phi3" else {}
    )
    if variant.startswith("qwen3_5"):
        edit_tensors(add_mtp(model), fuse_experts)
    # The builder looks for these under their old names.
    rope = json.loads((model / "config.json").read_text()).get("rope_parameters")
    if variant == "phi3":
        edit_json(model / "config.json", rope_parameters=rope | {"type": "longrope"})
    if variant == "gemma3_text":
        edit_json(
            model / "config.json",
            rope_parameters=rope | rope["full_attention"],
        )
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    outputs = [
        {"format": "onnx", "name": f"{a}-{b}", "provider": a, "precision": b} for a, b in TARGETS
    ]
    quantize = {"method": "rtn", "group_size": 32}
    quarry.write({"model": model, "quantize": quantize, "outputs": outputs, "eval": False})
    quarry.run()

    ids = torch.randint(VOCABULARY, (1, 40), generator=torch.Generator().manual_seed(0))
    source = judge.load(model)
    for provider, precision in TARGETS:
        ours, theirs = (
            folder / f"{provider}-{precision}" for folder in (quarry.out, quarry.folder)
        )
        builder(model, theirs, provider, precision)
        assert {file.name for file in ours.glob("*.onnx")} == {
            file.name for file in theirs.glob("*.onnx")
        }
        for graph in ours.glob("*.onnx"):
            onnx.checker.check_model(graph)
            (ops, ports), (their_ops, their_ports) = map(describe, (graph, theirs / graph.name))
            # Its MTP head has an Identity on an output, and a quantized `fc`.
            assert ops ^ their_ops <= ({"Identity", "MatMul"} if graph.stem == "mtp" else set())
            assert ports == their_ports
        found, wanted = (
            json.loads((folder / "genai_config.json").read_text())["model"]
            for folder in (ours, theirs)
        )
        assert found["type"] == wanted["type"]
        for key in ("inputs", "outputs", "session_options"):
            assert found["decoder"][key] == wanted["decoder"][key]

        if precision == "fp16":
            # Phi-3's long RoPE is chosen by TRT-RTX itself.
            own = ids[:, :20] if provider == "trt-rtx" else ids
            expected = source(own).logits
            errors = (Session(ours / "model.onnx")(own) - expected).norm(dim=-1)
            assert (errors / expected.norm(dim=-1)).median() < 0.01
