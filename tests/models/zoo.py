"""Tiny randomly initialized transformers models, each with a batch that gives a loss."""

import peft
import torch
import transformers as hf

VOCABULARY = 50
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = dict(SIZES, vocab_size=VOCABULARY, num_key_value_heads=1, pad_token_id=0, bos_token_id=1, eos_token_id=2)
SEQ2SEQ = dict(
    vocab_size=VOCABULARY,
    d_model=16,
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
    },
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    decoder_start_token_id=1,
)
IMAGES = {"image_size": 16, "patch_size": 8, "num_labels": 3}


def text(length=7):
    ids = torch.randint(3, VOCABULARY, (2, length))
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 2])}


def speech():
    return {"input_features": torch.randn(2, 8, 20), "labels": torch.randint(3, VOCABULARY, (2, 5))}


def gpt2():
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
    return hf.GPT2LMHeadModel(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def lora():
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(llama(), config)


def t5():
    config = hf.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config)


def whisper():
    config = hf.WhisperConfig(
        **SEQ2SEQ, num_mel_bins=8, max_source_positions=10, suppress_tokens=None, begin_suppress_tokens=None
    )
    return hf.WhisperForConditionalGeneration(config)


def resnet():
    return hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    )


def convnext():
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3, drop_path_rate=0.1)
    return hf.ConvNextForImageClassification(config)


def swin():
    config = hf.SwinConfig(
        image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4, num_labels=3
    )
    return hf.SwinForImageClassification(config)


MODELS = {
    "gpt2": (gpt2, text),
    "llama": (llama, text),
    "lora": (lora, text),
    "t5": (t5, text),
    "whisper": (whisper, speech),
    "resnet": (resnet, images),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, vocab_size=VOCABULARY)), text),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, **IMAGES)), images),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), text),
    "convnext": (convnext, images),
    "deberta": (
        lambda: hf.DebertaV2ForMaskedLM(hf.DebertaV2Config(**SIZES, vocab_size=VOCABULARY, relative_attention=True)),
        text,
    ),
    "gemma2": (lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=4)), text),
    "mamba": (
        lambda: hf.MambaForCausalLM(
            hf.MambaConfig(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=1, state_size=4)
        ),
        text,
    ),
    "opt": (lambda: hf.OPTForCausalLM(hf.OPTConfig(**DECODER, ffn_dim=24, word_embed_proj_dim=16)), text),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8)), text),
    "swin": (swin, images),
}
