"""Gives a worker on the CPU what only CUDA's has: its default start-up, sleep and offloading."""

import ctypes
from unittest import mock

import numpy as np
import torch
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.warmup import preserve_serving_state, run_kv_cache_sizing_warmup


class LikeCuda(CPUWorker):
    def load_model(self, **options):
        """The CPU would repack the weights, and then could not reload them."""

        def plain(layer, **others):
            layer.cpu_linear = torch.nn.functional.linear

        with (
            mock.patch.object(utils, "dispatch_cpu_unquantized_gemm", plain),
            mock.patch.object(vocab_parallel_embedding, "dispatch_cpu_unquantized_gemm", plain),
        ):
            super().load_model(**options)

    def compile_or_warm_up_model(self):
        with preserve_serving_state(self.model_runner):
            run_kv_cache_sizing_warmup(self.model_runner, self.execute_model, self.sample_tokens)
        return super().compile_or_warm_up_model()

    def sleep(self, level=1):
        for cache in self.model_runner.kv_caches:
            cache.fill_(-1)  # NaN in every dtype


class Bypassed(CPUWorker):
    def compile_or_warm_up_model(self):
        result = super().compile_or_warm_up_model()
        del self.model_runner.prepare_inputs  # our hook
        return result


class Copies:
    """Both the copy engine and its stream. A copy is late: it happens when it is next asked for."""

    def __init__(self, device_to_cpu):
        self.device_to_cpu, self._pending, self._polls = device_to_cpu, [], 0

    def new_stream(self):
        return Copies(self.device_to_cpu)

    def new_batch(self, num_ops):
        return CopyBatch(*np.zeros((3, num_ops), dtype=np.uint64))

    def submit(self, batch, num_ops):
        columns = (x[:num_ops].tolist() for x in (batch.dst_ptrs, batch.src_ptrs, batch.sizes))
        self._pending, self._polls = list(zip(*columns, strict=True)), 3

    def done(self):
        self._polls -= 1
        if self._polls <= 0:
            self.synchronize()
        return not self._pending

    def synchronize(self):
        while self._pending:
            ctypes.memmove(*self._pending.pop())

    def wait_for(self, previous):
        previous.synchronize()

    def nothing(self):
        return None

    make_compute_wait = synchronize
    wait_for_compute = abort = close = elapsed_seconds = nothing


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu, **others):
        return Copies(device_to_cpu)


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "Runtime")
