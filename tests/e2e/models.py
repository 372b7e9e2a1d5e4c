"""Tiny random models, and tokenizers in each family's style."""

import functools
import json

import torch
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from bench.judge import wikitext

VOCABULARY = 1024
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MIXED = [
    "",
    " ",
    "Hello  world!\n\n\tIt's 12345.678, isn't it? I'LL see.  \r\n ",
    "def f(x):\n    return {'a': x ** 2}  # note\n\n\n\tint main() { return a->b[0x1F]; }",
    "Привет, мир! Γειά σου. שלום مرحبا ١٢٣ नमस्ते दुनिया สวัสดี",
    "你好,世界。こんにちは、カタカナ 한국어 \u1112\u1161\u11ab ①²½ Ⅻ",
    "😀 👩\u200d👩\u200d👧 🇯🇵👍🏽 ❤\ufe0f x\u0301 e\u0301 A\u030a \u212b ﬁ ſ 'ſ",
    "a\u00a0b\u2003c\u180ed \u180e e\u200bf\u0085g\u2028h\x00i\x1cj\x7f\ufeff",
    "<s>x <|im_start|>user\nhi<|im_end|> <|im_ <s><s>  <pad>  y \n<pad><pad>\tz <new> w<new>",
    "a" * 5000 + " " * 300 + "=" * 1000,
]


@functools.cache
def tokenizer(style, byte_tokens=0xF0):
    sentencepiece = style in ("llama2", "metaspace", "gemma")
    special = ["<unk>", "<s>"]
    if sentencepiece:
        made = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        made.pre_tokenizer = pre_tokenizers.Metaspace()
        special += [f"<0x{byte:02X}>" for byte in range(byte_tokens)]  # Emoji may fall to <unk>.
    else:
        made = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
        pattern = QWEN_PATTERN.replace(
            r"|\p{N}|", r"|\p{N}{1,3}|" if style == "llama3" else r"|\p{N}|"
        )
        split = ("removed", True) if style == "phi4" else ("isolated", False)
        made.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(pattern), *split),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=special,
        initial_alphabet=[] if sentencepiece else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator(wikitext("valid")[:100_000].splitlines() + MIXED[2:5] * 20, trainer)
    if style == "qwen":
        made.normalizer = normalizers.NFC()
    else:
        template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        made.post_processor = processors.Sequence([processors.ByteLevel(), template])
    if style == "llama2":
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        made.pre_tokenizer = None
    if style == "gemma":
        made.normalizer = normalizers.Replace(" ", "▁")
        made.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    if style == "metaspace":
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if sentencepiece:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (style != "gemma"))
    made.add_special_tokens(
        [AddedToken("<pad>", lstrip=True, rstrip=True), "<|im_start|>", "<|im_"]
    )
    made.add_tokens([AddedToken("<new>", normalized=True)])
    return made


def make_model(folder, family="llama", dtype=torch.bfloat16, shard=None, seed=0, **settings):
    shapes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.08,
        "bos_token_id": 1,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    if tower := settings.pop("vision_config", None):
        config = AutoConfig.for_model(family, text_config=shapes | settings, vision_config=tower)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shapes | settings))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:  # Norms of one and biases of zero would hide their own loss.
            parameter.data += 0.3 * torch.randn_like(parameter)
        if name.endswith("A_log"):  # So would a state that is gone after one token.
            parameter.data -= torch.linspace(0, 7, len(parameter))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard or "1GB")
    if tower and family.startswith("qwen"):
        processor = {"processor_class": "Qwen3VLProcessor"}
        processor["image_processor_type"] = "Qwen2VLImageProcessor"
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    tokenizer("qwen").save(str(folder / "tokenizer.json"))
    return folder
