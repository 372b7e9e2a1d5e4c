"""Tiny random models of every family, and an MTP head built from transformers' own layers."""

import copy
import json

import torch
from models import make_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

TRAINED = {"original_max_position_embeddings": 64}
WINDOW = {"sliding_window": 24}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 128}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
GEMMA = WINDOW | {
    "head_dim": 64,
    "query_pre_attn_scalar": 48,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 16,
}
GEMMA_TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, "factor": 4.0} | keys}


def longrope(pairs, trained):
    factors = {
        "short_factor": [1 + i / 20 for i in range(pairs)],
        "long_factor": [1.0 + i for i in range(pairs)],
    }
    return {
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": pairs / 16} | factors,
        "original_max_position_embeddings": trained,
    }


# One for each family. These go through whole runs.
FAMILIES = {
    "mistral": ("mistral", WINDOW),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_next": ("qwen3_next", HYBRID | SHARED),
    "qwen3_5": ("qwen3_5", HYBRID | MROPE | {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRID | SHARED | MROPE | {"vision_config": QWEN_TOWER}),
    "gemma3": ("gemma3", GEMMA | {"vision_config": GEMMA_TOWER}),
    "phi3": ("phi3", WINDOW | longrope(12, 100)),
}
VARIANTS = FAMILIES | {
    "llama": ("llama", {}),
    "llama-biases-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 48},
    ),
    "llama-linear": ("llama", rope("linear")),
    "llama-dynamic": ("llama", rope("dynamic")),
    "llama-3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "qwen2": ("qwen2", {"dtype": torch.float16}),
    "qwen2-yarn": ("qwen2", rope("yarn", **TRAINED)),
    "qwen2-windows": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"dtype": torch.float32}),
    "qwen3-biases": ("qwen3", {"attention_bias": True, "head_dim": 16}),
    "qwen3_moe-renormalized": (
        "qwen3_moe",
        EXPERTS | WINDOW | {"norm_topk_prob": True, "use_sliding_window": True},
    ),
    "qwen3_5_text": ("qwen3_5_text", HYBRID | MROPE | {"tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", HYBRID | SHARED | MROPE),
    "gemma3_text": ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0}),
    "phi3-short": ("phi3", longrope(16, 200)),
}


def make_variant(folder, variant, **more):
    family, settings = VARIANTS[variant]
    return make_model(folder, family, **copy.deepcopy(settings) | more)


def edit_tensors(model, edit):
    path = model / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def fuse_experts(tensors):
    """As the published Qwen3.5 files have them."""
    first = "0.down_proj.weight"
    for prefix in [name[: -len(first)] for name in tensors if name.endswith(f".experts.{first}")]:
        parts = {
            kind: torch.stack([tensors.pop(f"{prefix}{e}.{kind}_proj.weight") for e in range(4)])
            for kind in ("gate", "up", "down")
        }
        tensors[prefix + "gate_up_proj"] = torch.cat([parts["gate"], parts["up"]], 1)
        tensors[prefix + "down_proj"] = parts["down"]


def add_mtp(model):
    """With a shuffled copy of the full-attention block."""

    def add(tensors):
        torch.manual_seed(1)
        for name in [name for name in tensors if ".layers.1." in name]:
            own = tensors[name]
            shuffled = own.flatten()[torch.randperm(own.numel())].view_as(own)
            tensors["mtp.layers.0." + name.split(".layers.1.")[1]] = shuffled
        tensors["mtp.fc.weight"] = (0.08 * torch.randn(128, 256)).bfloat16()
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors[f"mtp.{norm}.weight"] = (0.3 * torch.randn(128)).bfloat16()

    edit_tensors(model, add)
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    (model / "config.json").write_text(json.dumps(config))
    return model


@torch.inference_mode()
def draft_logits(model, folder, mtp, ids):
    """For all positions but the last. `mtp` has the head's float tensors, by their whole names."""
    config = AutoConfig.from_pretrained(folder).get_text_config()
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    own = {name.removeprefix("mtp."): tensor.float() for name, tensor in mtp.items()}
    fuse_experts(own)
    decoder = model.get_decoder()
    head = type(decoder)(config).float().eval()
    assert head.load_state_dict(own, strict=False).missing_keys == ["embed_tokens.weight"]

    def norm(x, name):
        return torch.rms_norm(x, [128], 1 + own[f"pre_fc_norm_{name}.weight"], config.rms_norm_eps)

    hidden = decoder(ids).last_hidden_state[:, :-1]
    both = [norm(decoder.embed_tokens(ids[:, 1:]), "embedding"), norm(hidden, "hidden")]
    return model.lm_head(head(inputs_embeds=torch.cat(both, -1) @ own["fc.weight"].T)[0])
