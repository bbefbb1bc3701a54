"""Past a limit the error is clear, and the model and the cache go on as if nothing had happened."""

import mmap
from unittest import mock

import pytest
import torch
from tiny import BOUNDARIES, SCOUTING, build, feed, patch, prompt
from tolerances import assert_logits
from transformers import DynamicCache, StaticCache

from sfi_cuda import ops
from sfi_cuda._core import free_memory
from sfi_cuda._local.layers import Layers

PAGE = 128 * 2 * 2 * 16 * 4  # bytes, in each of the two layers


def started(length):
    model, caches, ids = build(), [DynamicCache(), DynamicCache()], [prompt(length)]
    patch(model, SCOUTING, min_fast_steps=0)
    for cache in caches:
        feed(model, cache, ids)
    return model, *caches


def assert_goes_on(model, cache, untouched):
    for token in [min(BOUNDARIES), *prompt(5)]:  # a failed step may make the next one slow
        assert_logits(feed(model, cache, [[token]]), feed(model, untouched, [[token]]))


def test_memory_runs_out_as_the_cache_grows():
    model, cache, untouched = started(128)
    with (
        mock.patch.object(free_memory, "_free_bytes", return_value=PAGE * 3 // 2),
        pytest.raises(MemoryError, match="cannot grow"),
    ):
        feed(model, cache, [[1]])
    assert_goes_on(model, cache, untouched)


def test_a_static_cache_counts_with_its_capacity():
    model = started(1)[0]
    with (
        mock.patch.object(free_memory, "_free_bytes", return_value=7 * PAGE),
        pytest.raises(MemoryError, match="cannot grow"),
    ):
        feed(model, StaticCache(config=model.config, max_cache_len=512), [[1]])


@pytest.mark.parametrize("granted", [0, 2, 5])
def test_address_space_runs_out_as_the_cache_moves(granted):
    model, cache, untouched = started(100)
    real, answers = mmap.mmap, iter(range(granted))

    def refusing(*args, **options):
        if next(answers, None) is None:
            raise OSError("no room")
        return real(*args, **options)

    with mock.patch.object(mmap, "mmap", refusing), pytest.raises(MemoryError, match="reserve"):
        feed(model, cache, [prompt(1300)])
    assert_goes_on(model, cache, untouched)


def test_a_batch_beyond_any_machine():
    model, cache, untouched = started(2000)
    with pytest.raises(MemoryError, match=r"cannot grow by \d+ MiB"):
        cache.batch_repeat_interleave(10**7)
    assert_goes_on(model, cache, untouched)


def test_a_reordering_that_fails_halfway_is_not_used():
    model, cache, _ = started(100)
    with (
        mock.patch.object(Layers, "_send_table", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        cache.reorder_cache(torch.tensor([0]))
    with pytest.raises(ValueError, match="reset the cache"):
        feed(model, cache, [[1]])
    cache.reset()
    assert_logits(feed(model, cache, [[1, 2]]), feed(model, DynamicCache(), [[1, 2]]))


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"/a/b/memory.max": "max", "/a/memory.max": "5000", "/a/memory.stat": "anon 1000"}, 4000),
        ({"/memory.max": "7000"}, 7000),
        ({"/memory/c/memory.stat": "hierarchical_memory_limit 3000\ntotal_rss 1000"}, 2000),
        ({}, 1000 << 10),
    ],
)
def test_a_control_group_has_its_own_limit(files, free):
    files = {f"/sys/fs/cgroup{name}": text for name, text in files.items()}
    files["/proc/meminfo"] = "MemAvailable:  900 kB\nSwapFree: 100 kB\n"
    files["/proc/self/cgroup"] = "5:cpu:/x\n4:memory:/c\n0::/a/b\n"
    with mock.patch.object(free_memory, "_text", lambda path: files.get(str(path), "")):
        assert free_memory._free_bytes() == free


def test_a_context_beyond_the_kernels():
    k = torch.zeros(1, 2**10, 1, 16)
    table = torch.zeros(1, 2**20 + 1, dtype=torch.int32)
    with pytest.raises(ValueError, match=str(2**30)):
        ops.dense_decode(k[:, :1], k, k, table, table[:, 0])
