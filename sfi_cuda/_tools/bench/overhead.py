"""The controller's own time: what a patched step spends in this library, outside the kernels."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any
from unittest import mock

from transformers import AttentionInterface, AttentionMaskInterface

from sfi_cuda._native import extension
from sfi_cuda.integrations.transformers._attention import NAMES
from sfi_cuda.integrations.transformers._forward import Forward
from sfi_cuda.integrations.transformers._layer import PagedLayer


class Overhead:
    """It counts Python, torch's dispatcher, the binding, and its own timers."""

    seconds = 0.0

    @contextmanager
    def counting(self) -> Iterator[None]:
        signs = {(Forward, "__call__"): 1, (Forward, "stock"): -1, (PagedLayer, "update"): 1}
        with ExitStack() as stack:
            for (owner, name), sign in signs.items():
                timed = self._timed(getattr(owner, name), sign)
                stack.enter_context(mock.patch.object(owner, name, timed))
            for interface, name in product((AttentionInterface, AttentionMaskInterface), NAMES):
                stack.callback(interface.register, name, own := interface()[name])
                interface.register(name, self._timed(own, 1))
            self.seconds = extension.kernel_seconds()
            yield
            self.seconds -= extension.kernel_seconds()

    def _timed(self, function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += sign * (time.perf_counter() - start)
            return result

        return timed
