"""OpenAI's sampling fields, as the arguments of `generate`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sfi_cuda._tools.serve.requests import Refusal, Sampling

_LEAST_TEMPERATURE = 1e-4  # Below it, decoding is greedy, and dividing would overflow.


def sampling_options(request: Sampling, own: Any) -> dict[str, Any]:
    """A field that is left out has the checkpoint's value, from `own`, or else OpenAI's."""

    def chosen(name: str, usual: float) -> Any:
        values = getattr(request, name, None), getattr(own, name, None) if own.do_sample else None
        return next((x for x in values if x is not None), usual)

    if (temperature := chosen("temperature", 1.0)) < _LEAST_TEMPERATURE:
        return {"do_sample": False}
    limits = {"top_p": float(chosen("top_p", 1.0)), "top_k": chosen("top_k", 0)}
    return {"do_sample": True, "temperature": float(temperature)} | limits


class Penalties:
    """Adds `logit_bias`, and penalises the tokens of the answer, never those of the prompt."""

    def __init__(self, request: Sampling, prompt_tokens: int, vocabulary: int) -> None:
        self._request, self._start = request, prompt_tokens
        for token in request.logit_bias:
            if not (token.isdecimal() and len(token) < 10 and int(token) < vocabulary):
                raise Refusal("logit_bias", f"{token[:20]!r} is no token id below {vocabulary}")
        self._tokens = torch.tensor(list(map(int, request.logit_bias)), dtype=torch.long)
        self._biases = torch.tensor(list(request.logit_bias.values()))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        request = self._request
        if request.frequency_penalty or request.presence_penalty:
            counts = input_ids[0, self._start :].bincount(minlength=scores.shape[1])
            scores = scores - request.frequency_penalty * counts
            scores = scores - request.presence_penalty * (counts > 0)
        if request.logit_bias:
            scores = scores.index_add(
                1, self._tokens.to(scores.device), self._biases.to(scores)[None]
            )
        return scores
