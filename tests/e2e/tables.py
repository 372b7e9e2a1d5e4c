"""What the tests of GGUF and MLC have in common."""

import torch
from families import HYBRID, VARIANTS, make_variant

from bench import judge


def export(quarry, model, *outputs, **keys):
    quarry.write(
        {"model": model, "quantize": {"method": "rtn"}, "outputs": outputs, "eval": False} | keys
    )
    return quarry.run()


def typed(kind, name=None, **keys):
    return {
        "format": "mlc" if kind.islower() else "gguf",
        "type": kind,
        "name": name or kind,
    } | keys


def with_data(text, method="auto"):
    return {
        "quantize": {"method": method},
        "calibration": {"data": text, "samples": 16, "tokens": 64},
        "eval": {"samples": 2},
    }


def make_runnable(folder, variant, **more):
    """A variant with what llama.cpp needs of its family."""
    family, settings = VARIANTS[variant]
    if HYBRID.keys() <= settings.keys():
        more = {"linear_key_head_dim": 32} | more
    if family == "qwen3_moe":
        more = {"mlp_only_layers": [], "norm_topk_prob": True} | more
    return make_variant(folder, variant, **more)


def draw_ids(count):
    return torch.randint(1000, (count,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.inference_mode()
def source_logits(model, ids):
    return judge.load(model)(torch.tensor([ids])).logits[0]


def assert_refused_unread(quarry, model, output, words):
    quarry.write({"model": model, "outputs": [output]})
    assert words in quarry.refusal(command="plan")
    assert words in quarry.refusal()
    assert not (quarry.home / "digests").exists()
