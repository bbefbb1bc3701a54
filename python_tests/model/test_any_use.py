"""Cache operations, hooks, edits and interrupts in any order, over every kind of layer.

A stock model gets the same calls. Each outcome must be its result, or an error.
"""

import contextlib
import copy
import pickle
import random
from collections import Counter

import pytest
import torch
from tiny import VOCABULARY, build, feed, interrupt_at, patch
from tolerances import assert_logits
from transformers import DynamicCache

import sfi_cuda

MODELS = {
    "plain": lambda: build(),
    "sliding": lambda: build("gemma3_text"),
    "linear": lambda: build("lfm2", layer_types=["conv", "full_attention"]),
    "mla": lambda: build("deepseek_v3", first_k_dense_replace=2),
}


class Side:
    def __init__(self, model):
        self.model, self.hooks = model, []
        self.cache = DynamicCache(config=model.config)


class Run:
    """Each action draws its arguments, and returns what to do to either side."""

    def __init__(self, stock, ours, seed, seen):
        self.stock, self.ours, self.seen = Side(stock), Side(ours), seen
        self.random, self.batch = random.Random(seed), 2

    def tokens(self, count):
        return [self.random.choices(range(1, VOCABULARY), k=count) for _ in range(self.batch)]

    def prompt(self):
        rows = self.tokens(self.random.choice([2, 9, 140]))
        return lambda side: feed(side.model, side.cache, rows)

    def decode(self):
        steps = [self.tokens(1) for _ in range(self.random.choice([1, 2, 9]))]
        return lambda side: torch.stack([feed(side.model, side.cache, x) for x in steps])

    def crop(self):
        count = min(self.random.randint(1, 20), self.stock.cache.get_seq_length() - 1)
        return lambda side: side.cache.crop(-count)

    def reorder(self):
        rows = torch.tensor(self.random.choices(range(self.batch), k=self.batch))
        return lambda side: side.cache.reorder_cache(rows)

    def duplicate(self):
        how = self.random.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
        return lambda side: setattr(side, "cache", how(side.cache))

    def edit(self):
        part, in_place = self.random.choice(["keys", "values"]), self.random.random() < 0.5

        def apply(side):
            held = getattr(layer := side.cache.layers[1], part)
            if in_place:
                held[0, :, -5:] *= -2
            else:
                setattr(layer, part, held.flip(2))

        return apply

    def hook(self):
        names = [n for n, x in self.stock.model.model.named_modules() if type(x) is torch.nn.Linear]
        name = self.random.choice(names)
        change = self.random.choice([torch.neg, torch.tanh, lambda x: x.roll(1, 0)])

        def apply(side):
            module = side.model.model.get_submodule(name)
            side.hooks.append(module.register_forward_hook(lambda *x: change(x[2])))

        return apply

    def unhook(self):
        def apply(side):
            while side.hooks:
                side.hooks.pop().remove()

        return apply

    def weights(self):
        name = self.random.choice([name for name, _ in self.stock.model.named_parameters()])

        def apply(side):
            weight = side.model.get_parameter(name)
            weight.data = -weight.data

        return apply

    def interrupt(self):
        """The pass is repeated, unless it had already taken its tokens."""
        rows, when = self.tokens(self.random.choice([1, 1, 6])), self.random.randrange(900)

        def apply(side):
            length = side.cache.get_seq_length()
            if side is self.ours:
                with contextlib.suppress(KeyboardInterrupt), interrupt_at(when):
                    feed(side.model, side.cache, rows)
            if side.cache.get_seq_length() == length:
                feed(side.model, side.cache, rows)
            return feed(side.model, side.cache, [[5]] * self.batch)

        return apply

    def take(self, action):
        apply, before = action(), copy.deepcopy(self.stock.cache)
        try:
            expected = apply(self.stock)
        except (RuntimeError, ValueError):  # such as a crop that a window cannot make
            self.stock.cache = before
            return
        try:
            result = apply(self.ours)
        except ValueError:
            self.seen["error"] += 1
            self.ours.cache = copy.deepcopy(self.stock.cache)
            return
        if expected is not None:
            assert_logits(result, expected)
            self.seen[action.__name__] += 1
            self.seen["replayed"] += sfi_cuda.stats(self.ours.model).replayed_steps > 0


@pytest.mark.parametrize("kind", MODELS)
def test_each_outcome_is_stocks_or_an_error(kind):
    stock, seen = MODELS[kind](), Counter()
    patch(ours := copy.deepcopy(stock), sfi_cuda.Config())
    for seed in range(10):
        run = Run(stock, ours, seed, seen)
        actions = [run.prompt, run.crop, run.reorder, run.duplicate, run.edit, run.hook]
        actions += [run.weights, *[run.unhook, run.interrupt] * 2, *[run.decode] * 5]
        for action in [run.prompt, *run.random.choices(actions, k=25), run.decode, run.unhook]:
            run.take(action)
    compared = [seen[name] for name in ("prompt", "decode", "interrupt")]
    assert min(*compared, seen["replayed"]) > 0
    assert seen["error"] < sum(compared) / 3, seen
