"""The emulator must notice what a GPU would punish."""

import pytest
from backends import needs_emulator
from emulator import emulating, machine

pytestmark = [needs_emulator, pytest.mark.emulated]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("misaligned", "misaligned"),
        ("global bounds", "out-of-bounds access to global memory, in thread 63"),
        ("shared bounds", "out-of-bounds access to shared memory, in thread 63"),
        ("no wait", "before its copy was waited for"),
        ("short wait", "before its copy was waited for"),
        ("no barrier", "race in shared memory"),
        ("overwrite", "race in shared memory"),
        ("divergent barrier", "divergent barrier"),
        ("divergent shuffle", "divergent warp"),
        ("too large", "over the chip's limits"),
        ("no warp barrier", "race in shared memory"),
        ("warp barrier between warps", "race in shared memory"),
        ("no global barrier", "race in global memory"),
        ("blocks without a fence", "race in global memory with a write by thread 40"),
        ("blocks without a second fence", "race in global memory with a write by thread 40"),
        ("blocks without a barrier", "race in global memory with a write by thread 40"),
        ("tasks that wait for too few", "race in global memory"),
        ("tasks that wait for too many", "a block that has not started"),
    ],
)
def test_mistakes_are_caught(kind, message):
    with emulating(), pytest.raises(RuntimeError, match=message):
        machine.run_broken_kernel(kind)


def test_a_handover_between_blocks_passes_and_is_counted():
    with emulating(counting=True):
        machine.run_broken_kernel("blocks in good order")
        (c,) = machine.take_counts()
    # The first block waits for a fence and its ticket, and the last also for a fence.
    assert sorted(block.round_trips for block in c.blocks) == [2, 3]


def test_strided_accesses_are_counted():
    with emulating(counting=True):
        machine.run_broken_kernel("strided")
        (c,) = machine.take_counts()
    assert (c.bytes_asked, c.bytes_moved, c.bytes_wide) == (64 * 4, 64 * 32, 0)
    assert c.bank_conflicts == 2 * 31


def test_a_task_that_waits_is_in_a_later_phase():
    with emulating(counting=True):
        machine.run_broken_kernel("tasks in good order")
        (c,) = machine.take_counts()
    assert sorted(block.phase for block in c.blocks) == [0, 0, 1]


def test_a_loop_waits_again_after_the_turns_that_it_is_unrolled_by():
    with emulating(counting=True):
        machine.run_broken_kernel("loop")
        (c,) = machine.take_counts()
    assert c.blocks[0].round_trips == 512 // 8
