"""What the compiler made of the kernels."""

import os
import re

import pytest
from emulator.machine_code import count, dump, kernels, loops, main_loop

from sfi_cuda import _C

pytestmark = [
    pytest.mark.machine_code,
    pytest.mark.skipif(not _C.has_cuda(), reason="this build has no CUDA kernels"),
]
ONLY = os.environ.get("CUDAARCHS")
ARCHITECTURES = ["sm_80", "sm_90a", "sm_100", "sm_120"]


def in_this_build(architecture):
    is_built = not ONLY or architecture.removeprefix("sm_") in ONLY
    return pytest.mark.skipif(not is_built, reason=f"CUDAARCHS={ONLY} leaves out {architecture}")


every_architecture = pytest.mark.parametrize(
    "architecture", [pytest.param(x, marks=in_this_build(x)) for x in ARCHITECTURES]
)


def named(part, architecture):
    return [code for name, code in kernels("-arch", architecture).items() if part in name]


@every_architecture
def test_main_loops_use_tensor_cores_and_asynchronous_copies(architecture):
    found = [
        main_loop(code)
        for code in named("TensorCores", architecture) + named("Fp8Cores", architecture)
    ]
    assert len(found) == 18 + 5
    for loop in found:
        for pattern in ("HMMA.16816.F32", r"LDGSTS\S*\.128", r"LDSM\.16\.M88", r"LDSM\.16\.MT88"):
            assert count(pattern, loop), pattern


@every_architecture
def test_no_copy_asks_l2_for_more_than_the_emulator_counts(architecture):
    found = kernels("-arch", architecture).values()
    assert sum(count("LDGSTS", code) for code in found) > 100
    assert not any(count(r"\bLTC\d+B", code) for code in found)


@every_architecture
def test_nothing_spills_to_local_memory(architecture):
    found = kernels("-arch", architecture)
    assert len(found) > 20
    assert [name for name, code in found.items() if count(r"\b(LDL|STL)\b", code)] == []


@every_architecture
def test_the_scan_takes_at_most_900_instructions_for_a_record(architecture):
    """For four queries of 128 channels and a fine sketch. Both sides of every branch count."""
    (code,) = named("ScoutScanILi1E", architecture)
    # That loop is unrolled: 72 products, and inner loops that take one turn.
    executed = len(next(body for body in loops(code) if count("HMMA", body) == 72))
    print(f"\n{architecture}: {executed} instructions")
    assert executed <= 900


@every_architecture
def test_no_load_bypasses_coherence(architecture):
    """Blocks hand results to each other within a launch. Such a load could give stale ones."""
    found = kernels("-arch", architecture)
    assert sum(count(r"\bLDG\.", code) for code in found.values()) > 1000
    assert [name for name, code in found.items() if count(r"\bLDG\S*\.CONSTANT", code)] == []


@in_this_build("sm_100")
@in_this_build("sm_80")
def test_later_chips_get_ptx_and_profilers_get_lines():
    assert re.search(r"sm_100\.ptx", dump("-lptx"))
    assert ".debug_line" in dump("-elf", "-arch", "sm_80")
