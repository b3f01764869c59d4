"""Stock models of transformers, built small from configs. Each has a plain form and another right one."""

from typing import Any

import torch
import transformers

_VOCABULARY = 96
_WIDTHS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
_DECODER = {**_WIDTHS, "vocab_size": _VOCABULARY, "num_key_value_heads": 2, "max_position_embeddings": 32}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
# Dropout is off, since two right forms need not draw alike.
_TEXT = {
    "gpt2": (
        transformers.GPT2LMHeadModel,
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32, "vocab_size": _VOCABULARY}
        | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    ),
    "llama": (transformers.LlamaForCausalLM, _DECODER),
    "mistral": (transformers.MistralForCausalLM, {**_DECODER, "sliding_window": 8}),
    "qwen3": (transformers.Qwen3ForCausalLM, {**_DECODER, "head_dim": 8}),
    "gemma": (transformers.GemmaForCausalLM, {**_DECODER, "head_dim": 8}),
    "gpt_neox": (transformers.GPTNeoXForCausalLM, {**_WIDTHS, "vocab_size": _VOCABULARY}),
    "bert": (
        transformers.BertForMaskedLM,
        {**_WIDTHS, "vocab_size": _VOCABULARY, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
}
_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [2, 2, 2, 2]}
_IMAGES = {
    "resnet": (transformers.ResNetForImageClassification, {**_STAGES, "embedding_size": 8, "layer_type": "basic"}),
    "convnext": (transformers.ConvNextForImageClassification, _STAGES),
    "mobilenet": (
        transformers.MobileNetV1ForImageClassification,
        {"depth_multiplier": 0.1, "classifier_dropout_prob": 0.0},
    ),
    "vit": (transformers.ViTForImageClassification, {**_WIDTHS, "image_size": 64}),
    "swin": (
        transformers.SwinForImageClassification,
        {
            "image_size": 64,
            "embed_dim": 12,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
            "drop_path_rate": 0.0,
        },
    ),
}
NAMES = [*_TEXT, *_IMAGES]


def _to_channels_last(_: torch.nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
    return args[0].contiguous(memory_format=torch.channels_last)


def build(name: str, is_plain: bool) -> torch.nn.Module:
    """Build a model. The form that is not plain has fused attention, and channels_last if it takes images."""
    kind, sizes = (_TEXT | _IMAGES)[name]
    attention = "sdpa" if kind._supports_sdpa and not is_plain else "eager"
    more = _TOKENS if name in _TEXT else {"num_labels": 10}
    model = kind(kind.config_class(**sizes, **more, attn_implementation=attention))
    if name in _IMAGES and not is_plain:
        model.to(memory_format=torch.channels_last).register_forward_pre_hook(_to_channels_last)
    return model


def arguments(name: str, dtype: torch.dtype) -> list[Any]:
    if name in _TEXT:
        return [torch.randint(_VOCABULARY, (2, 16)), {}]
    return [torch.randn(4, 3, 64, 64).to(dtype), {}]
