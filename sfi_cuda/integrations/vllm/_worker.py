"""Hooks one worker: tells the serving state which requests and tokens each step has."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.attention import selector
from vllm.v1.attention.backends import registry

from sfi_cuda import ops
from sfi_cuda._core.boundaries import boundary_table
from sfi_cuda._core.stats import Stats
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.check import check_once
from sfi_cuda._serving.batch import Batch, Entry
from sfi_cuda._serving.requests import Request, Requests, Shape
from sfi_cuda.config import Config
from sfi_cuda.integrations.vllm._backend import Backend, Impl
from sfi_cuda.integrations.vllm._support import refuse

logger = init_logger("vllm.sfi_cuda")
_LOG_SECONDS = 10


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """On this object alone. `around` gets the stock method first."""
    setattr(owner, name, partial(around, getattr(owner, name)))


class Attachment:
    state: Requests

    def __init__(self, worker: Any, config: Config) -> None:
        self._worker, self._config, self._vllm = worker, config, worker.vllm_config
        self._scheduled: tuple[list[Request], Tensor] | None = None
        self._batch: Batch | None = None
        self._logged, self._next_log = Stats(), 0.0
        worker.sfi_stats = self._stats
        _wrap(worker, "load_model", self._load_model)
        _wrap(worker, "get_kv_cache_spec", self._with_config)
        _wrap(worker, "determine_available_memory", self._available_memory)
        _wrap(worker, "initialize_from_config", self._allocate)
        _wrap(worker, "compile_or_warm_up_model", self._warm_up)
        _wrap(worker, "execute_model", self._execute)
        if worker.use_v2_model_runner:
            _wrap(worker.model_runner, "prepare_inputs", self._prepare_v2)
        else:
            _wrap(worker.model_runner, "_prepare_inputs", self._prepare_v1)

    def _with_config(self, stock: Any) -> Any:
        with set_current_vllm_config(self._vllm):
            return stock()

    def _load_model(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        # The CPU platform heeds only CPU_ATTN. Another engine in this process must stay stock.
        names, attention = registry.AttentionBackendEnum, self._vllm.attention_config
        attention.backend = names.CPU_ATTN if self._worker.device.type == "cpu" else names.CUSTOM
        before = dict(registry._ATTN_OVERRIDES)
        try:
            registry.register_backend(attention.backend, f"{Backend.__module__}.Backend")
            selector._cached_get_attn_backend.cache_clear()
            stock(*args, **kwargs)
        finally:
            attention.backend = None
            registry._ATTN_OVERRIDES.clear()
            registry._ATTN_OVERRIDES.update(before)
            selector._cached_get_attn_backend.cache_clear()
        self._adopt_layers()

    def _adopt_layers(self) -> None:
        context = self._vllm.compilation_config.static_forward_context
        layers = [layer for layer in context.values() if hasattr(layer, "get_attn_backend")]
        for number, layer in enumerate(layers):
            if layer.get_attn_backend() is not Backend or not isinstance(layer.impl, Impl):
                refuse(f"layers of {type(layer).__name__}")
            layer.impl.number, layer.impl.plan = number, self._plan
        shapes = {(x.num_heads, x.num_kv_heads, x.head_size) for x in layers}
        if len(shapes) != 1:
            refuse("models whose attention layers differ in shape")
        model, scheduler = self._vllm.model_config, self._vllm.scheduler_config
        limits = (scheduler.max_num_seqs, model.max_model_len, scheduler.max_num_batched_tokens)
        has_softcap = any(layer.impl.softcap for layer in layers)
        self._shape = Shape(len(layers), *shapes.pop(), model.dtype, *limits, has_softcap)
        if self._worker.device.type == "cuda":
            check_once(self._worker.device, model.dtype, self._shape.dim, None)

    def _available_memory(self, stock: Any) -> int:
        available: int = stock()
        reserve = self._shape.reserve(self._config, self._worker.device)
        if reserve >= available:
            raise ValueError(
                f"sfi_cuda needs {reserve >> 20} MiB for {self._shape.slots} requests, but the KV "
                f"cache has {available >> 20} MiB in all: lower max_num_seqs, or give it more"
            )
        where = _device.describe(self._worker.device)
        logger.info(
            "Slow-Fast Inference is on, with %s and %d MiB: %s", where, reserve >> 20, self._config
        )
        return available - reserve

    def _allocate(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        model, boundaries = self._vllm.model_config, torch.zeros(0, dtype=torch.bool)
        if self._config.budget is not None:
            boundaries = boundary_table(cached_tokenizer_from_config(model), model.get_vocab_size())
        self.state = Requests(self._config, self._shape, boundaries, self._worker.device)
        stock(*args, **kwargs)

    def _warm_up(self, stock: Any) -> Any:
        result = stock()  # the V2 runner runs requests of its own here
        self.state.tally.reset()
        return result

    def _execute(self, stock: Any, scheduled: Any) -> Any:
        # A request that is admitted again has lost its blocks, or has a longer prompt.
        state, was_busy = self.state, bool(self.state.running)
        for name in scheduled.preempted_req_ids or ():
            if self._worker.rank == 0:
                logger.info("Request %s was preempted: it will select its tokens anew", name)
            state.release([name])
        state.release(scheduled.finished_req_ids)
        state.release(request.req_id for request in scheduled.scheduled_new_reqs)
        state.release(scheduled.scheduled_cached_reqs.resumed_req_ids)
        try:
            result = stock(scheduled)
            if self._batch is not None:
                with torch.inference_mode():
                    self._batch.commit()
        except BaseException:
            if self._batch is not None:
                with torch.inference_mode():
                    self._batch.abort()
            raise
        finally:
            self._scheduled = self._batch = None
        if time.monotonic() > self._next_log or (was_busy and not state.running):
            self._log(always=was_busy and not state.running)
        return result

    def _prepare_v1(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        result, runner = stock(*args, **kwargs), self._worker.model_runner
        names = runner.input_batch.req_ids
        requests = [self.state.admit(name, runner.requests[name].num_tokens) for name in names]
        self._scheduled = requests, runner.input_ids.gpu
        return result

    def _prepare_v2(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        batch = stock(*args, **kwargs)
        pairs = zip(batch.req_ids, batch.prefill_len_np.tolist(), strict=True)
        self._scheduled = [self.state.admit(*pair) for pair in pairs], batch.input_ids
        return batch

    def _plan(self, common: Any) -> Batch | None:
        if self._scheduled is not None and self._batch is None:
            requests, ids = self._scheduled
            # Without speculation the host's bound is the length itself.
            starts = common.query_start_loc_cpu.tolist()
            lengths = common.seq_lens_cpu_upper_bound.tolist()
            entries = [
                Entry(request, row, starts[row], starts[row + 1] - starts[row], lengths[row])
                for row, request in enumerate(requests)
            ]
            self._batch = Batch(self.state, entries, common.block_table_tensor, ids)
        return self._batch

    def _stats(self) -> dict[str, Any]:
        ops.check_faults()
        return vars(self.state.tally.stats()) | {"requests": len(self.state.running)}

    def _log(self, always: bool) -> None:
        """The only place where a step waits for the device."""
        self._next_log = time.monotonic() + _LOG_SECONDS
        ops.check_faults()
        stats = self.state.tally.stats()
        steps = max(stats.slow_steps + stats.fast_steps + stats.dense_steps, 1)
        if self._worker.rank == 0 and (always or stats != self._logged):
            logger.info(
                "SFI since the start: %.1f%% fast steps, %.1f%% slow, %.1f%% of the cache read; "
                "%d requests hold state",
                *(100 * x for x in (stats.fast_steps / steps, stats.slow_steps / steps)),
                *(100 * stats.kv_read_fraction, len(self.state.running)),
            )
        self._logged = stats
