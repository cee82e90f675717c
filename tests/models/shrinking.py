"""A tiny model of any architecture of transformers, from its default configuration."""

import torch
import transformers as hf

VOCABULARY = 64
_SIZES = {
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers "
    "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank",
    16: "head_dim d_kv v_head_dim",
    32: "hidden_size n_embd d_model dim embed_dim embedding_size word_embed_proj_dim intermediate_size n_inner d_ff "
    "ffn_dim hidden_dim decoder_ffn_dim encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size",
    VOCABULARY: "vocab_size max_position_embeddings n_positions",
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def shrunk(auto_class, architecture):
    defaults = hf.AutoConfig.for_model(architecture).to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if defaults.get(name) is not None}
    tokens = {name: token for name, token in _TOKENS.items() if name in defaults}
    config = hf.AutoConfig.for_model(architecture, **sizes, **tokens)
    with torch.device("meta"):
        if sum(x.numel() for x in auto_class.from_config(config).parameters()) > 3e6:
            raise ValueError(f"{architecture} stays large")
    return auto_class.from_config(config)
