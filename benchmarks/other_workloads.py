"""More models of the same kinds as in workloads.py. They show whether a gain carries over."""

import torch
from workloads import NEW_TOKENS, Built, Workload, padded_text, pretrained

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _t5() -> Built:
    model = pretrained("ForSeq2SeqLM", "google-t5/t5-small")
    return model, {**padded_text(4, 128), "labels": torch.randint(30000, (4, 64))}


def _lora() -> Built:
    from peft import LoraConfig, get_peft_model

    model, tokens = pretrained("ForCausalLM", SMOL_LM).float(), torch.randint(49152, (2, 128))
    adapters = LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    return get_peft_model(model, adapters), {"input_ids": tokens, "labels": tokens}


def _mpnet() -> Built:
    return pretrained("", "sentence-transformers/all-mpnet-base-v2"), padded_text(8, 64)


def _vision_transformer() -> Built:
    return pretrained("", "facebook/dinov2-small"), {"pixel_values": torch.randn(4, 3, 224, 224)}


def _convolutional(architecture: str) -> Built:
    from transformers import AutoConfig, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_config(AutoConfig.for_model(architecture, num_labels=1000))
    return model, {"pixel_values": torch.randn(4, 3, 224, 224)}


def _generation(kind: str, name: str) -> Built:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return pretrained(kind, name).float(), {"input_ids": torch.arange(100, 108)[None], **lengths}


OTHER_WORKLOADS = {
    "t5-train": Workload("T5-small, fine-tuning, 4 × 128 to 4 × 64", _t5, training=True),
    "smol-lora": Workload("SmolLM2-135M, LoRA on a frozen base, 2 × 128", _lora, training=True),
    "mpnet": Workload("all-mpnet-base-v2, inference, 8 × 64", _mpnet),
    "dinov2": Workload("DINOv2-small, inference, 4 × 224 × 224", _vision_transformer),
    "convnext": Workload("ConvNeXt-T, inference, 4 × 224 × 224", lambda: _convolutional("convnext")),
    "mobilenet": Workload("MobileNetV2, inference, 4 × 224 × 224", lambda: _convolutional("mobilenet_v2")),
    "smol-generate": Workload(
        "SmolLM2-135M, `generate`, 16 tokens after 8", lambda: _generation("ForCausalLM", SMOL_LM), generates=True
    ),
    "t5-generate": Workload(
        "T5-small, `generate`, 16 tokens for 8",
        lambda: _generation("ForSeq2SeqLM", "google-t5/t5-small"),
        generates=True,
    ),
}
