"""`sfi_cuda.trace` tells what each step read."""

import pytest
import torch
from tiny import LIMIT, SCOUTING, build, generate, patch, prompt

import sfi_cuda


def test_it_changes_no_result_and_counts_like_stats():
    model, prompts = build(), [prompt(90), prompt(LIMIT - 4)]
    patch(model, SCOUTING)
    expected = generate(model, prompts, 20)[1]
    with sfi_cuda.trace(model) as steps:
        assert torch.equal(generate(model, prompts, 20)[1], expected)
    stats, kinds = sfi_cuda.stats(model), [kind for step in steps for kind in step.kinds]
    counts = [kinds.count(kind) for kind in ("slow", "fast", "dense")]
    assert counts == [stats.slow_steps, stats.fast_steps, stats.dense_steps]
    assert min(counts) > 0
    generate(model, prompts, 20)
    assert (len(steps), steps[0].layers) == (19, {})
    assert sfi_cuda.stats(model).replayed_steps


@pytest.mark.parametrize("pack", [True, False])
def test_the_positions_are_those_that_attention_read(pack):
    model, outputs = build(), []
    patch(model, SCOUTING, estimate_unread=False, pack=pack)
    attention = model.model.layers[1].self_attn
    attention.o_proj.register_forward_pre_hook(lambda _, given: outputs.append(given[0][0, -1]))
    with sfi_cuda.trace(model, layers=[1]) as steps:
        ids = torch.tensor([prompt(120)])
        cache = model.generate(ids, max_new_tokens=12, return_dict_in_generate=True).past_key_values
    k, v = (x[0].repeat_interleave(3, 0) for x in (cache.layers[1].keys, cache.layers[1].values))
    assert {"slow", "fast"} == {step.kinds[0] for step in steps}
    for length, step, output in zip(range(121, 132), steps, outputs[1:], strict=True):
        layer = step.layers[1]
        (read,), (scouted,) = layer.positions, layer.scouted
        is_fast = step.kinds == ["fast"]
        assert read.shape == (2, length)
        assert is_fast == bool(scouted.any()) == (not read.all())
        assert read[scouted].all()
        mask = read.repeat_interleave(3, 0)[:, None]
        expected = torch.nn.functional.scaled_dot_product_attention(
            layer.queries[0, :, None], k[:, :length], v[:, :length], mask
        )
        torch.testing.assert_close(output, expected.flatten(), atol=1e-4, rtol=1e-4)


def test_bad_input():
    model = build("gemma3_text")
    with pytest.raises(ValueError, match="not patched"), sfi_cuda.trace(model):
        pass
    patch(model)
    with pytest.raises(ValueError, match=r"full attention: \[1\]"), sfi_cuda.trace(model, [0]):
        pass
