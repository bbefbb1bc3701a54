"""The method as masked attention, for one sequence. It shares no code with the library."""

import copy

import numpy as np
import torch
from tolerances import SCOUT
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
        best = np.argsort(-worth, kind="stable")[: c.selected // c.block_size]
        keep[h, j] = np.isin(j // c.block_size, best)
    return torch.from_numpy(keep)


def guessed(c, keys):
    """[n, channels], as the sketch has them."""
    parts = []
    for group in keys.split(128):
        mean = group.mean(0).bfloat16()
        rest = group - mean
        width = rest.abs().mean(0).bfloat16()
        shape = rest.sign() * width
        if c.fine_sketch:
            wide = width.argsort(descending=True, stable=True)[:16]
            left = (rest - shape)[:, wide]
            shape[:, wide] += left.sign() * left.abs().mean(0)
        gain = rest.square().sum(1) / (rest * shape).sum(1)
        parts.append(mean + gain.nan_to_num(0)[:, None] * shape)
    return torch.cat(parts)


def scout(c, q, keys, scale, sinks, in_view, picks):
    """One KV head. Kernels round their guesses, so this takes the library's choice, if it is right.

    `picks` holds the library's choices that are still to be checked, each beside its queries.
    """
    place = next(i for i, (x, _) in enumerate(picks) if (x - q).abs().max() <= 1e-3 * q.std())
    indices, chosen = picks.pop(place)[1], torch.zeros_like(in_view)
    chosen[indices[indices >= 0]] = True
    assert c.pack != bool((chosen & in_view).any()) or not c.sink + c.selected
    chosen &= ~in_view
    assert chosen.sum() == c.scouted
    anchors = torch.cat([q @ torch.cat([keys[:4], keys[-28:]]).T * scale, sinks], 1)
    scores = (q @ guessed(c, keys).T * scale - anchors.logsumexp(1, keepdim=True)).amax(0)
    # One token on each side is excused: a key that is almost the mean may get the other sign.
    missed, taken = scores[~chosen & ~in_view].sort().values, scores[chosen].sort().values
    assert len(missed) < 2 or missed[-2] - taken[1] <= SCOUT * scores.std()
    return chosen


def unread_key(c, q, keys, values, fitted, in_view, cap):
    """The logit and value that stand for the tokens out of view, for one KV head's scaled queries.

    `fitted` is the row's length at its last slow step. For MLA there are no `values`, and the value
    is a latent.
    """
    span = fitted - c.sink - c.recent
    sample = [c.sink + i * span // min(span, 512) for i in range(min(span, 512))]
    means = torch.cat([g.mean(0).bfloat16().float().expand_as(g) for g in keys.split(128)])
    rounding = q.abs() @ keys[sample].square().mean(0).sqrt() / 256
    logits = q @ means[~in_view].T - rounding[:, None]
    logit = (cap * (logits / cap).tanh() if cap else logits).logsumexp(1) + 0.5
    if values is None:
        return logit, keys[sample].mean(0)
    dim, v = keys.shape[1], values[sample]
    covariance = torch.cov(torch.cat([keys[sample], v], 1).T, correction=0)
    bound = covariance.diag()[dim:].sqrt()
    return logit, v.mean(0) + (0.7 * q @ covariance[:dim, dim:]).clamp(-bound, bound)


class Oracle:
    def __init__(self, model, config, boundaries):
        self.model, self.c, self.boundaries = copy.deepcopy(model), config, boundaries
        AttentionInterface.register("oracle", lambda *a, oracle, **k: oracle.attention(*a, **k))
        self.model.config.get_text_config()._attn_implementation = "oracle"
        self.cache = DynamicCache(config=self.model.config.get_text_config())
        self.kept, self.fast_run, self.kinds = {}, 0, []
        self.columns = None  # of its tokens in a padded batch: a sliding window counts the padding

    @torch.no_grad()
    def feed(self, tokens, prefill=False, **inputs):
        """Returns the logits after `tokens`, a list."""
        c = self.c
        limit = max(c.sink + c.budget + c.recent, c.dense_until or 0)
        if self.cache.get_seq_length() + len(tokens) <= limit:
            self.kind = "dense"
        elif (
            prefill
            or not self.kept
            or (tokens[0] in self.boundaries and self.fast_run >= c.min_fast_steps)
        ):
            self.kind = "slow"
        else:
            self.kind = "slow" if self.fast_run == c.max_fast_steps else "fast"
        self.fast_run = self.fast_run + 1 if self.kind == "fast" else 0
        if not prefill:
            self.kinds.append(self.kind)
        wanted = (0 if c.scouted else 16) if c.prefill_queries is None else c.prefill_queries
        self.observed = min(wanted, c.recent)
        self.too_few = prefill and not 0 < self.observed <= len(tokens)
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
        visible, unread = torch.ones(q_len, n, dtype=torch.bool).tril(n - q_len), None
        if (
            sliding_window is not None
            and sliding_window < self.model.config.max_position_embeddings
        ):
            columns = torch.arange(n) if self.columns is None else self.columns[-n:]
            visible &= columns > columns[-q_len:, None] - sliding_window
        elif self.kind == "slow":
            observed, keys = logits[:, :, -max(self.observed, 1) :], k[0]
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
            if c.scouted:
                visible |= self.scouted(module, q[0, :, 0], k[0], scaling, declared, visible)
            if c.scouted and c.estimate_unread:
                unread = self.unread(module, q[0, :, 0], k[0], v[0], scaling, cap, visible)
            visible = visible[:, None, None]
        logits = logits.masked_fill(~visible, -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        if (sinks := declared.get("s_aux")) is not None:
            total = torch.logaddexp(total, sinks.view(heads, -1, 1, 1))
        out = ((logits - total).exp() @ v[0, :, None]).flatten(0, 1)
        if unread is not None:
            logit, value, trust = unread
            share = trust * (logit - total.flatten()).sigmoid()
            out = out.lerp(value[:, None], share[:, None, None])
        return out.transpose(0, 1)[None], None

    def unread(self, module, q, keys, values, scale, cap, in_view):
        fitted = self.kept[module.layer_idx].shape[1]
        if not hasattr(module, "kv_b_proj"):
            heads = zip(q.chunk(len(keys)), keys, values, in_view, strict=True)
            pairs = [unread_key(self.c, x * scale, k, v, fitted, s, cap) for x, k, v, s in heads]
            return *map(torch.cat, zip(*pairs, strict=True)), 1
        q, keys = self.absorbed(module, q)
        logit, latent = unread_key(self.c, q * scale, keys[0], None, fitted, in_view[0], cap)
        weight = module.kv_b_proj.weight.unflatten(0, (len(q), -1))[:, -values.shape[2] :]
        return logit, weight @ latent[: weight.shape[2]], 0.6

    def absorbed(self, module, q):
        """MLA's queries and keys over the latent."""
        layer = self.cache.layers[module.layer_idx]
        plain = q.shape[1] - layer.values.shape[3]
        weight = module.kv_b_proj.weight.unflatten(0, (len(q), -1))[:, :plain]
        q = torch.cat([(q[:, None, :plain] @ weight)[:, 0], q[:, plain:]], 1)
        return q, torch.cat([layer.keys, layer.values], 3)[0]

    def scouted(self, module, q, keys, scale, declared, in_view):
        sinks = declared.get("s_aux")
        sinks = q[:, :0] if sinks is None else sinks[:, None]
        if hasattr(module, "kv_b_proj"):
            q, keys = self.absorbed(module, q)
        heads = zip(q.chunk(len(keys)), keys, sinks.chunk(len(keys)), in_view, strict=False)
        return torch.stack([scout(self.c, x, k, scale, s, v, self.picks) for x, k, s, v in heads])


def cache_name():
    """transformers renamed the keyword."""
    from transformers.modeling_outputs import BaseModelOutputWithPast

    return "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
