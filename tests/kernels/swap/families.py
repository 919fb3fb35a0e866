"""A tiny model of each causal family in transformers, shrunk from its default config."""

import copy

import torch
import transformers
from support import DEVICE
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, LAYERS = 101, 2
MAX_PARAMETERS = 30_000_000

_NAMES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "hidden_size d_model n_embd emb_dim dim embedding_size word_embed_proj_dim lru_width "
    "embedding_dim attention_hidden_size d_embed adapter_in_dim adapter_out_dim "
    "input_embedding_size output_embedding_size",
    96: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim intermediate_size_mlp dim_ff dense_intermediate_size feed_forward_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_decoder_layers num_encoder_layers num_blocks depth num_experts_per_tok moe_topk moe_k "
    "top_k_experts num_experts_per_token",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads",
    16: "head_dim d_head dim_head kv_channels v_head_dim qk_head_dim linear_key_head_dim d_kv "
    "linear_value_head_dim global_head_dim hidden_size_per_layer_input index_head_dim "
    "mamba_d_state state_size ssm_state_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size mamba_chunk_size index_topk",
    1: "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_INDEXED = {"n_heads": 4, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
# What a family needs beyond that, often because its default config leaves it out.
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 4}},
    "deepseek_v2": _ROUTED,
    "dory": {"num_hidden_layers": 3, "layer_types": None}
    | dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    "dots1": _ROUTED,
    "granitemoehybrid": _MAMBA,
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {
        "index_num_heads": 1,
        "index_layers": [],
        "kv_source_layers": [0, 1],
        "layer_types": ["sliding_attention"] * 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "marian": {"decoder_vocab_size": VOCABULARY},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXED.items()},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * LAYERS}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},  # It reseeds.
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(values):
    layers = [values[name] for name in _NAMES[LAYERS].split()[:5] if values.get(name)]
    small = {}
    for name, value in values.items():
        if name == "per_layer_config":
            continue
        if name == "head_dim" and value and value == values.get("qk_rope_head_dim"):
            value = _SIZES["qk_rope_head_dim"]
        elif isinstance(value, dict) and name != "id2label":
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) in layers:
            value = [value[0], value[-1]]
            value = [_SIZES[name]] * LAYERS if name in _SIZES else value
        elif name in _SIZES and type(value) is int:
            value = _SIZES[name]
        elif name.endswith(("token_id", "token_index")) and value:
            value = min(value, VOCABULARY - 1) if isinstance(value, int) else None
        small[name] = value
    return small


def tiny_config(family, **changes):
    cls = transformers.CONFIG_MAPPING[family]
    values = _shrunk(cls().to_dict()) | copy.deepcopy(_OWN.get(family, {})) | changes
    return cls.from_dict(values)


def tiny_model(family, **changes):
    """Its weights are stirred, so that no bias is zero and every activation bends."""
    config = tiny_config(family, **changes)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{family} shrinks only to {size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.train()


def loaded_model(family, folder, **changes):
    """As people get one: saved, and then loaded with every default."""
    tiny_model(family, **changes).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def llama(**changes):
    """One block, and a head that is aligned."""
    return tiny_model("llama", **{"num_hidden_layers": 1, "vocab_size": 104} | changes).to(DEVICE)
