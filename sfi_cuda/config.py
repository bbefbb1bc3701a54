"""The method's settings."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

_MAX_TOKENS = 2**28
# Below this, the default budget leaves out too few tokens to pay for the scan and the gathers.
_DEFAULT_DENSE_UNTIL = 6144
# On a GPU, sparse decoding has a fixed cost, which a batch shares. It equals dense attention over
# this many channels of K and V. Each row also costs as much as so many tokens of its own. Both are
# fitted to the projection in docs/cuda.md, for an H100.
_CUDA_FIXED_CHANNELS, _CUDA_ROW_TOKENS = 20480 * 2048, 4096

_OPTIONAL = ("budget", "prompt_budget", "scout", "dense_until", "prefill_queries")
_INTEGERS = {
    "sink": (0, _MAX_TOKENS),
    "recent": (1, _MAX_TOKENS),
    "budget": (1, _MAX_TOKENS),
    "prompt_budget": (1, _MAX_TOKENS),
    "scout": (0, _MAX_TOKENS),
    "min_fast_steps": (0, _MAX_TOKENS),
    "block_size": (1, _MAX_TOKENS),
    "max_fast_steps": (0, _MAX_TOKENS),
    "prefill_queries": (0, 16),
    "dense_until": (0, _MAX_TOKENS),
    "radius": (0, _MAX_TOKENS),
}

# Within these ranges no step overflows fp32. csrc/api/expect.h has the same ones.
_REALS = {
    "alpha": (0.1, 1),
    "gamma": (0, 2),
    "beta": (0, 16),
    "power": (0.01, 16),
    "eta": (0, 2),
    "lambda_clip": (0, 1),
    "alpha_soft": (0, 1),
    "alpha_cross": (0, 1),
    "temperature": (0.01, 100),
    "eps": (1e-12, 1e-2),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings of Slow-Fast Inference. docs/method.md gives the formulas."""

    sink: int = 4
    """How many of the first tokens every fast step reads."""
    recent: int = 256
    """How many of the latest tokens every fast step reads."""
    budget: int | None = 2048
    """How many other tokens a fast step reads. `None` is dense mode, which selects nothing."""
    scout: int | None = None
    """How much of `budget` each fast step chooses anew from the keys' sketch. The last slow step's
    selection gives the rest. `None` is three quarters of `budget`, and 0 turns the scout off."""
    block_size: int = 1
    """Tokens are selected in aligned blocks of this size, which divides `budget` and `scout`."""
    min_fast_steps: int = 32
    """A sentence boundary makes a step slow only after this many fast steps."""
    max_fast_steps: int = 64
    """After this many fast steps the next is slow, even in mid-sentence."""
    dense_until: int | None = None
    """Rows of up to this many tokens stay dense, as do those that `budget` covers anyway. `None` is
    6,144 with the default `budget`, and otherwise 0. Under `patch` on CUDA, a small batch raises
    that 6,144."""
    prefill_queries: int | None = None
    """The prompt's last queries that make the first selection; at most `recent` are used. With 0,
    the first decode step is slow and makes it. `None` is 0 with a scout, and otherwise 16."""
    pack: bool = True
    """Copy the selected tokens into a compact buffer: faster steps for more memory."""
    fine_sketch: bool = True
    """Give the sketch's widest channels a second bit: a better scout for a slower scan."""
    estimate_unread: bool = True
    """Let one extra key stand for the tokens that a fast step does not read. It needs the scout."""
    cache_dtype: str | None = None
    """`"fp8"` nearly halves the cache of a 16-bit model. `None` keeps the model's dtype."""
    prompt_budget: int | None = None
    """How many earlier tokens each chunk of a prompt chooses, beside a sink and a window. It makes
    long prompts faster, and changes their keys and values. `None` reads prompts densely."""

    # The Selector: evidence, prior, fusion, suppression, exclusivity.
    alpha: float = 0.5
    gamma: float = 0.5
    beta: float = 0.3973
    power: float = 1.8
    eta: float = 0.28
    lambda_clip: float = 0.02
    alpha_soft: float = 0.5
    radius: int = 16
    alpha_cross: float = 0.35
    temperature: float = 2.0
    eps: float = 1e-8

    def __post_init__(self) -> None:
        for name, (low, high) in (_INTEGERS | _REALS).items():
            value = getattr(self, name)
            if name in _OPTIONAL and value is None:
                continue
            whole = name in _INTEGERS
            if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
                kind = "an integer" if whole else "a number"
                raise TypeError(f"{name} is {value!r}, but must be {kind}")
            number = int(getattr(self, name)) if whole else float(value)
            if not low <= number <= high:
                raise ValueError(f"{name} is {value!r}, but must be from {low} to {high}")
            object.__setattr__(self, name, number)
        for name in ("pack", "fine_sketch", "estimate_unread"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} is {flag!r}, but must be True or False")
        if self.cache_dtype not in (None, "fp8"):
            error = ValueError if isinstance(self.cache_dtype, str) else TypeError
            raise error(f"cache_dtype is {self.cache_dtype!r}, but must be None or 'fp8'")
        if self.budget is None:
            return
        for name, size in (("budget", self.budget), ("scout", self.scout or 0)):
            if size % self.block_size:
                raise ValueError(
                    f"{name} is {size}, which is no multiple of block_size, {self.block_size}"
                )
        if self.scouted > self.budget:
            raise ValueError(f"scout is {self.scout}, which is more than budget, {self.budget}")

    @property
    def scouted(self) -> int:
        """The tokens of `budget` that the scout chooses."""
        if self.budget is None:
            return 0
        share = self.budget // self.block_size * 3 // 4 * self.block_size
        return share if self.scout is None else self.scout

    @property
    def selected(self) -> int:
        """The tokens of `budget` that a slow step chooses."""
        return (self.budget or 0) - self.scouted

    @property
    def dense_limit(self) -> int | None:
        """The longest row that needs no selection. Dense mode has no limit."""
        if self.budget is None:
            return None
        usual = _DEFAULT_DENSE_UNTIL if self.budget == Config.budget else 0
        wanted = usual if self.dense_until is None else self.dense_until
        return max(self.sink + self.budget + self.recent, wanted)

    @property
    def observed_queries(self) -> int:
        """How many of a prompt's last queries make a selection."""
        if self.budget is None:
            return 0
        usual = 0 if self.scouted else 16
        return min(usual if self.prefill_queries is None else self.prefill_queries, self.recent)

    @property
    def changes_prompts(self) -> bool:
        """Whether a prompt may leave other keys and values than in dense mode."""
        return self.cache_dtype is not None or self.prompt_budget is not None

    def selects_at(self, tokens: int) -> bool:
        """Whether a row of this length is too long to stay dense."""
        return (limit := self.dense_limit) is not None and tokens > limit

    def on_cuda(self, channels: int, batch: int) -> Config:
        """With the default `dense_until` for a layer that has so many channels for each token."""
        if self.dense_until is not None or self.budget != Config.budget:
            return self
        break_even = _CUDA_FIXED_CHANNELS // (channels * batch) + _CUDA_ROW_TOKENS
        return replace(self, dense_until=max(break_even, _DEFAULT_DENSE_UNTIL))

    @classmethod
    def paper(cls, **settings: Any) -> Config:
        """The published method, whatever the defaults become. Keywords replace its fields."""
        published = cls(
            scout=0,
            min_fast_steps=0,
            dense_until=0,
            prefill_queries=16,
            fine_sketch=False,
            estimate_unread=False,
        )
        return with_settings(published, settings)


def with_settings(config: Config, settings: dict[str, Any]) -> Config:
    """A copy with these fields changed. The error for an unknown name lists the known ones."""
    known = [field.name for field in fields(config)]
    for name in settings.keys() - known:
        raise TypeError(f"there is no setting {name!r}, only: {', '.join(known)}")
    return replace(config, **settings)
