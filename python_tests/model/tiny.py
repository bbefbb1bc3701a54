"""Small random models of real transformers classes, and ways to run them."""

import contextlib
import linecache
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from oracle import Oracle, cache_name
from tolerances import assert_logits

import sfi_cuda
from sfi_cuda import ops
from sfi_cuda._core.plan import DecodePlan

LIBRARY = str(Path(sfi_cuda.__file__).parent)
VOCABULARY = 128
BOUNDARIES = set(range(5, VOCABULARY, 10))
SMALL = sfi_cuda.Config(sink=2, recent=20, budget=24, max_fast_steps=6, min_fast_steps=0, scout=0)
SCOUTING = sfi_cuda.Config(
    sink=2, recent=20, budget=24, max_fast_steps=6, min_fast_steps=2, prefill_queries=16
)
LIMIT = 2 + 20 + 24

MIXED = {
    "head_dim": 16,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MLA = EXPERTS | {"num_key_value_heads": 6, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
MLA |= {
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
GRANITE_4 = {"attention_multiplier": 0.1, "num_local_experts": 0, "num_experts_per_tok": 0}
GRANITE_4 |= {"shared_intermediate_size": 64, "position_embedding_type": "rope"}
GRANITE_4 |= {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}

# What follows a space only tells two variants apart.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "phi3": {"sliding_window": 4096},
    "gemma2": MIXED
    | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "attn_implementation": "eager"},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 16},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.1},
    "granitemoehybrid": GRANITE_4 | {"layer_types": ["attention"] * 2},
    "granitemoehybrid with mamba": GRANITE_4 | {"layer_types": ["mamba", "attention"]},
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "deepseek_v2": MLA | {"q_lora_rank": None},
    "deepseek_v3": MLA | {"q_lora_rank": 32, "first_k_dense_replace": 1},
    "minicpm3": MLA | {"q_lora_rank": 32, "scale_emb": 1},
}
SHARING = MIXED | {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 4,
    "hidden_size_per_layer_input": 0,
}
SHARING["layer_types"] = MIXED["layer_types"] * 3
# Each has a feature that the others lack. test_model_kinds.py runs them.
KINDS = {
    "llama with heads of 100": {"head_dim": 100},
    "gemma4_text with heads of 512": MIXED
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 0, "initializer_range": 0.05},
    "gemma4_text that shares keys": SHARING | {"global_head_dim": 32, "initializer_range": 0.05},
    "mimo_v2_flash": MIXED
    | EXPERTS
    | {"head_dim": 48, "v_head_dim": 24, "n_routed_experts": 4, "num_key_value_heads": 1},
    "falcon_h1": {
        "mamba_n_heads": 4,
        "mamba_d_ssm": 64,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
    "deepseek_v2 with a latent of 40": MLA
    | {"q_lora_rank": None, "kv_lora_rank": 40, "qk_rope_head_dim": 12},
}
# Changes to `build`, for models whose layers are not all paged.
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
HYBRIDS = {
    "gemma3_text": {},
    "gemma4_text that shares keys": {},
    "qwen3_5_text": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid with mamba": {},
    "falcon_h1": {},
}


class Tokenizer:
    def get_vocab(self):
        return {str(i): i for i in range(VOCABULARY)}

    def decode(self, ids):
        return "".join("." if i in BOUNDARIES else "a" for i in ids)


def build(family="llama", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    settings |= (FAMILIES | KINDS).get(family, {}) | changes
    attention = settings.pop("attn_implementation", None)
    config = transformers.AutoConfig.for_model(family.split()[0], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    # The padding token's embedding starts as zeros, and a query of zeros makes all tokens tie.
    embeddings = model.get_input_embeddings().weight.data
    embeddings[0] = embeddings[1].flip(0)
    return model.eval()


def patch(model, config=SMALL, **settings):
    return sfi_cuda.patch(model, Tokenizer(), config, **settings)


def prompt(length):
    return torch.randint(1, VOCABULARY, (length,)).tolist()


def left_padded(prompts):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[0] * (width - len(p)) + p for p in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]),
    }


def generate(model, prompts, count, cache=None, **options):
    """The new tokens, [batch][count], and their logits, [batch, count, vocabulary]."""
    if cache is not None:
        options[cache_name()] = cache
    output = model.generate(
        **{name: x.to(model.device) for name, x in left_padded(prompts).items()},
        **{"do_sample": False} | options,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[:, -count:].tolist(), torch.stack(output.logits, 1).cpu()


@torch.no_grad()
def feed(model, cache, rows, **options):
    return model(torch.tensor(rows), **{cache_name(): cache}, **options).logits[:, -1]


@contextlib.contextmanager
def watching(model):
    """Checks that each scout reads a sketch of the cache as it is. Collects (queries, picks)."""
    picks, attend = [], DecodePlan._attend_traced

    def checked(plan, reads, layer, *arguments):
        out, buffers, (table, lens, *_) = (
            attend(plan, reads, layer, *arguments),
            layer.buffers,
            plan.rows,
        )
        if reads[layer.number].picks is not None:
            fresh = ops.Sketch(torch.empty_like(buffers.sketch), table)
            ops.sketch_tokens(buffers.k_cache, table, lens, fresh, scales=buffers.scales)
            for b in plan.schedule.fast.nonzero().flatten().tolist():
                used = table[b, : -(-int(plan.schedule.recent_start[b]) // 128)]
                assert torch.equal(buffers.sketch[used], fresh.records[used])
                q, heads = (
                    x[b].cpu() for x in (reads[layer.number].queries, reads[layer.number].picks)
                )
                picks.extend(zip(q.chunk(len(heads)), heads, strict=True))
        return out

    with mock.patch.object(DecodePlan, "_attend_traced", checked), sfi_cuda.trace(model):
        yield picks


@contextlib.contextmanager
def interrupt_at(when):
    """Ctrl-C before the library's line number `when`, counted as they run. Collects those lines."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(LIBRARY):
            return None
        # An exception between a `with` block and its exit would leave torch's modes changed.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and not source.lstrip().startswith("with "):
            if len(lines) == when:
                raise KeyboardInterrupt
            lines.append((frame.f_code, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(None)


def assert_follows_the_method(model, prompts, count, config=SMALL, device="cpu", **options):
    """Each row equals the oracle's solo run, and so do the counts of steps."""
    oracles = [Oracle(model, config, BOUNDARIES) for _ in prompts]
    with (
        patch(model.to(device), config),
        watching(model) if config.scouted else contextlib.nullcontext() as picks,
    ):
        tokens, logits = generate(model, prompts, count, **options)
        stats = sfi_cuda.stats(model)
    for oracle, start, row, row_logits in zip(oracles, prompts, tokens, logits, strict=True):
        oracle.picks = picks
        expected = [oracle.feed(start, prefill=True), *(oracle.feed([t]) for t in row[:-1])]
        assert_logits(row_logits, torch.stack(expected))
        if not options.get("do_sample"):
            assert row == torch.stack(expected).argmax(1).tolist()
    kinds = [kind for oracle in oracles for kind in oracle.kinds]
    counts = (stats.slow_steps, stats.fast_steps, stats.dense_steps)
    assert counts == tuple(kinds.count(kind) for kind in ("slow", "fast", "dense"))
    return stats
