"""Small random models that keep the features of popular ones."""

import torch
import transformers
from tokenizers import Tokenizer, models

SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
SIZES |= {"max_position_embeddings": 1024, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES |= {"tie_word_embeddings": False}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 48}
FAMILIES = {
    # Its sliding layers have the larger blocks, and its last layers read earlier ones' keys.
    "gemma4_text": SLIDING
    | {"head_dim": 64, "global_head_dim": 128, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 256},
    "gpt_oss": SLIDING | {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 64}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mlp_only_layers": [0, 1, 2]}
    | {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0}
    | {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 128, "mamba_chunk_size": 32}
    | {"shared_intermediate_size": 128, "attention_multiplier": 0.2, "num_experts_per_tok": 0},
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 64, "num_hidden_layers": 2}
    | {"first_k_dense_replace": 2},
    "llama": {"head_dim": 64, "num_hidden_layers": 2},
    "mistral": {"sliding_window": 48, "num_hidden_layers": 1},
}
# vLLM's compiled rotary op on the CPU gets MLA's strided queries wrong, in stock vLLM too.
OPTIONS = {"deepseek_v3": {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}}
OPTIONS["granitemoehybrid"] = {"enable_prefix_caching": False}
OPTIONS["qwen3_next"] = {"enable_prefix_caching": False, "dtype": "bfloat16"}


def save(folder, family, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / family)
    words = {f"w{i}" + "." * (i % 8 == 5): i for i in range(config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(
        folder / family
    )
    return str(folder / family)
