"""The method as masked attention, for one sequence. It shares no code with the library."""

import copy

import numpy as np
import torch
from transformers import AttentionInterface, DynamicCache


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def normalised(x):
    return x / x.sum(-1, keepdims=True)


def choose(c, logits, norms):
    """Logits [kv_heads, group, queries, n] and norms [kv_heads, n] give a mask [kv_heads, n]."""
    heads, n = norms.shape
    j = np.arange(c.sink, n - c.recent)
    f = softmax(logits[..., j], -1)
    for _ in ("queries", "heads"):
        f = normalised(np.mean(f**c.alpha, axis=-2) ** (1 / c.alpha))
    u = (j - j[0]) / (j[-1] - j[0] + c.eps)
    position = np.exp(-c.beta * u**c.power) * (1 - u + c.eps) ** c.eta
    r = normalised((norms[:, j] + c.eps) ** -c.gamma * position)
    z = np.empty_like(f)
    for h in range(heads):
        mix = np.clip((f[h] @ f[h] - f[h] @ r[h]) / np.sum((f[h] - r[h]) ** 2), 0, c.lambda_clip)
        raw = np.log((1 - mix) * f[h] + mix * r[h] + c.eps)
        near = np.lib.stride_tricks.sliding_window_view(
            np.pad(raw, c.radius, constant_values=-np.inf), 2 * c.radius + 1
        )
        z[h] = raw - c.alpha_soft * (near.max(1) - raw)
    z += c.alpha_cross * np.log(np.maximum(softmax(z / c.temperature, 0), c.eps))
    keep = np.zeros((heads, n), dtype=bool)
    keep[:, : c.sink] = True
    for h in range(heads):
        worth = np.bincount(j // c.block_size, np.exp(z[h]))
        best = np.argsort(-worth, kind="stable")[: c.budget // c.block_size]
        keep[h, j] = np.isin(j // c.block_size, best)
    return torch.from_numpy(keep)


class Oracle:
    def __init__(self, model, config, boundaries):
        self.model, self.c, self.boundaries = copy.deepcopy(model), config, boundaries
        AttentionInterface.register("oracle", lambda *a, oracle, **k: oracle.attention(*a, **k))
        self.model.config.get_text_config()._attn_implementation = "oracle"
        self.cache = DynamicCache(config=self.model.config.get_text_config())
        self.kept, self.fast_run, self.kinds = {}, 0, []

    @torch.no_grad()
    def feed(self, tokens, prefill=False, **inputs):
        """Returns the logits after `tokens`, a list."""
        c = self.c
        if self.cache.get_seq_length() + len(tokens) <= c.sink + c.budget + c.recent:
            self.kind = "dense"
        elif prefill or tokens[0] in self.boundaries or not self.kept:
            self.kind = "slow"
        else:
            self.kind = "slow" if self.fast_run == c.max_fast_steps else "fast"
        self.fast_run = self.fast_run + 1 if self.kind == "fast" else 0
        if not prefill:
            self.kinds.append(self.kind)
        self.too_few = prefill and len(tokens) < min(c.prefill_queries, c.recent)
        output = self.model(
            torch.tensor([tokens]), **{cache_name(): self.cache}, oracle=self, **inputs
        )
        if self.too_few:
            self.kept = {}
        return output.logits[0, -1]

    def generate(self, prompt, count):
        """Greedy tokens, and the logits that chose them."""
        logits = [self.feed(prompt, prefill=True)]
        while len(logits) < count:
            logits.append(self.feed([int(logits[-1].argmax())]))
        return torch.stack(logits).argmax(1).tolist(), torch.stack(logits)

    def attention(self, module, q, k, v, mask, scaling, sliding_window=None, **declared):
        c, (_, heads, n, _), q_len = self.c, k.shape, q.shape[2]
        logits = q[0].unflatten(0, (heads, -1)) @ k[0, :, None].mT * scaling
        if cap := declared.get("softcap"):
            logits = cap * (logits / cap).tanh()
        visible = torch.ones(q_len, n, dtype=torch.bool).tril(n - q_len)
        if (
            sliding_window is not None
            and sliding_window < self.model.config.max_position_embeddings
        ):
            visible = visible.triu(n - q_len - sliding_window + 1)
        elif self.kind == "slow":
            observed, keys = logits[:, :, -min(c.prefill_queries, c.recent) :], k[0]
            if hasattr(module, "kv_b_proj"):  # MLA: all heads form one group, over the latent
                layer = self.cache.layers[module.layer_idx]
                observed, keys = (
                    observed.transpose(0, 1),
                    torch.cat([layer.keys, layer.values], 3)[0],
                )
            norms = keys.double().norm(dim=-1).numpy()
            self.kept[module.layer_idx] = choose(c, observed.double().numpy(), norms)
        elif self.kind == "fast":
            kept = self.kept[module.layer_idx]
            visible = (torch.arange(n) >= n - c.recent).repeat(heads, 1)
            visible[:, : kept.shape[1]] |= kept
            visible = visible[:, None, None]
        logits = logits.masked_fill(~visible, -torch.inf)
        weights = logits.softmax(-1)
        if (sinks := declared.get("s_aux")) is not None:
            weights *= (logits.logsumexp(-1, keepdim=True) - sinks.view(heads, -1, 1, 1)).sigmoid()
        return (weights @ v[0, :, None]).flatten(0, 1).transpose(0, 1)[None], None


def cache_name():
    """transformers renamed the keyword."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    return "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
