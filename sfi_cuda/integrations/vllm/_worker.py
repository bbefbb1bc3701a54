"""Hooks one worker: tells the serving state which requests and tokens each step has."""

from __future__ import annotations

import time
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.tokenizers import cached_tokenizer_from_config

from sfi_cuda import ops
from sfi_cuda._core.boundaries import boundary_table
from sfi_cuda._core.layout import padded
from sfi_cuda._core.stats import Stats
from sfi_cuda._native import device as _device
from sfi_cuda._selftest.check import check_once
from sfi_cuda._serving.batch import Batch, Step
from sfi_cuda._serving.requests import Entry, Requests
from sfi_cuda._serving.sizes import LayerShape, Sizes
from sfi_cuda.integrations.vllm._hooks import Hooks, Scheduled, wrap
from sfi_cuda.integrations.vllm._layers import choosing_backends, our_layers, shape_of
from sfi_cuda.integrations.vllm._support import config_of, slots_of

logger = init_logger("vllm.sfi_cuda")
_LOG_SECONDS = 10
_NO_BOUNDARIES = torch.zeros(1, dtype=torch.bool, device="cpu")


class Attachment:
    state: Requests

    def __init__(self, worker: Any, hooks: Hooks) -> None:
        self._worker, self._hooks, self._vllm = worker, hooks, worker.vllm_config
        self._config = config_of(self._vllm)
        self._scheduled: Scheduled | None = None
        self._step: Step | None = None
        self._fault: ValueError | None = None
        self._profiled_scratch, self._slots = 0, 0
        self._logged, self._next_log = Stats(), 0.0
        worker.sfi_stats = self._stats
        wrap(worker, "load_model", self._load_model)
        wrap(worker, hooks.cache_specs, self._with_config)
        wrap(worker, "determine_available_memory", self._available_memory)
        wrap(worker, "initialize_from_config", self._allocate)
        wrap(worker, "compile_or_warm_up_model", self._warm_up)
        wrap(worker, "execute_model", self._execute)
        hooks.attach(worker, self)

    def scheduled(self, step: Scheduled) -> None:
        self._scheduled = step

    def fits_graph(self, rows: int, longest: int) -> bool:
        return longest <= self.state.sizes.widest(rows)

    def plan(self, common: Any) -> Batch | None:
        if self._scheduled is None:
            return None
        if self._step is None:
            (names, ends, ids, graph_rows), admit = self._scheduled, self.state.admit
            # Without speculation the host's bound is the length itself.
            starts = common.query_start_loc_cpu.tolist()
            lengths = common.seq_lens_cpu_upper_bound.tolist()
            entries = [
                Entry(admit(name, ends[b]), b, starts[b], starts[b + 1] - starts[b], lengths[b])
                for b, name in enumerate(names)
            ]
            self._step = Step(self.state, entries, common.block_table_tensor, ids)
            if graph_rows is not None and not self._step.fits_graph(graph_rows):
                raise RuntimeError("vLLM chose a full CUDA graph that does not hold this step")
        return Batch(self.state, self._step, common.block_table_tensor)

    def plan_graph(self, common: Any) -> Batch:
        """For a capture, and for the replay of a data-parallel rank that has no request."""
        return Batch.for_graph(self.state, common.block_table_tensor)

    def take_scratch(self) -> None:
        """On CUDA, vLLM sizes the cache by the peak of a dummy run. So that run takes ours."""
        torch.empty(self._profiled_scratch, dtype=torch.uint8, device=self._worker.device)

    def _with_config(self, stock: Any) -> Any:
        with set_current_vllm_config(self._vllm):
            return stock()

    def _load_model(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        with choosing_backends(self._hooks):
            stock(*args, **kwargs)
        layers = our_layers(self._vllm)
        shapes = tuple(self._adopt(layer, name, list(layers)) for name, layer in layers.items())
        scheduler, context = self._vllm.scheduler_config, self._vllm.model_config.max_model_len
        limits = (scheduler.max_num_seqs, context, scheduler.max_num_batched_tokens)
        self._sizes = Sizes(self._config, shapes, self._worker.device, *limits)

    def _adopt(self, layer: Any, name: str, names: list[str]) -> LayerShape:
        shape, impl = shape_of(layer, names, self._vllm, self._config), layer.impl
        impl.number, impl.planner, impl.flash = names.index(name), self, None
        impl.layer, heads, device = layer, shape.heads, self._worker.device
        if device.type == "cuda":
            from sfi_cuda.integrations.vllm._flash import flash_for

            check_once(device, heads.dtype, padded(heads.dim), heads.v_dim, heads.is_fp8)
            with set_current_vllm_config(self._vllm):
                has_sinks = getattr(impl, "sinks", None) is not None
                impl.flash = flash_for(shape._replace(source=None), has_sinks, device)
        return shape._replace(has_flash=impl.flash is not None)

    def _available_memory(self, stock: Any) -> int:
        sizes, is_cuda = self._sizes, self._worker.device.type == "cuda"
        # vLLM captures a few graphs here to measure them, and then throws them away.
        self.state = Requests(sizes, int(sizes.selects), _NO_BOUNDARIES)
        self._profiled_scratch = sizes.scratch_bytes() * is_cuda
        available: int = stock()
        self._profiled_scratch = 0
        del self.state

        wanted = (slots_of(self._vllm) or sizes.slots_for(available)) * sizes.selects
        slots = torch.tensor(min(wanted, sizes.rows), device="cpu")
        torch.distributed.all_reduce(
            slots, torch.distributed.ReduceOp.MIN, get_tp_group().cpu_group
        )
        self._slots = int(slots)
        reserve = sizes.held_bytes(self._slots) + sizes.scratch_bytes() * (not is_cuda)
        if reserve >= available:
            raise ValueError(
                f"sfi_cuda needs {reserve >> 20} MiB for {self._slots} slots, but the KV cache has "
                f"{available >> 20} MiB in all: lower slots or max_num_seqs, or give it more"
            )
        logger.info(
            "Slow-Fast Inference is on in %d layers, with %s, %d slots and %d MiB: %s",
            *(len(sizes.layers), _device.describe(sizes.device), self._slots, reserve >> 20),
            self._config,
        )
        return available - reserve

    def _allocate(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        model, boundaries = self._vllm.model_config, _NO_BOUNDARIES
        if self._config.budget is not None:
            boundaries = boundary_table(cached_tokenizer_from_config(model), model.get_vocab_size())
        self.state = Requests(self._sizes, self._slots, boundaries)
        stock(*args, **kwargs)

    def _warm_up(self, stock: Any) -> Any:
        result = stock()  # the V2 runner runs requests of its own here
        self.state.begin_serving()
        return result

    def _execute(self, stock: Any, scheduled: Any) -> Any:
        if self._fault is not None:
            raise self._fault
        # A request that is admitted again has lost its blocks, or has a longer prompt.
        state, was_busy = self.state, bool(self.state.running)
        for name in scheduled.preempted_req_ids or ():
            if self._worker.rank == 0:
                logger.info("Request %s was preempted: it will select its tokens anew", name)
            state.release([name])
        state.release(scheduled.finished_req_ids)
        state.release(request.req_id for request in scheduled.scheduled_new_reqs)
        state.release(self._hooks.resumed(scheduled))
        try:
            result = stock(scheduled)
            has_prompt = self._step is not None and self._step.prompts is not None
        except BaseException:
            state.release(self._scheduled.names if self._scheduled else ())
            raise
        finally:
            self._scheduled = self._step = None
        is_done = was_busy and not state.running
        if is_done or (has_prompt and time.monotonic() > self._next_log):
            self._log(always=is_done)
        return result

    def _stats(self) -> dict[str, Any]:
        try:
            ops.check_faults()
        except ValueError as fault:  # Raised here, it would end only the server's logging.
            self._fault = fault
        state = self.state
        *_, bytes_read, dense_bytes = state.tally.sums.tolist()
        stats = state.tally.stats()
        names = ("slow_steps", "fast_steps", "dense_steps", "kv_read_fraction")
        return {name: getattr(stats, name) for name in names} | {
            "requests": len(state.running),
            "slotless_steps": state.slotless_steps,
            "bytes_read": bytes_read,
            "dense_bytes": dense_bytes,
        }

    def _log(self, always: bool) -> None:
        """It waits for the device, so a decode step never calls it."""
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
