"""What the decode kernels read, and how evenly, by the emulator's counts. `-s` prints them."""

import pytest
import torch
from backends import Emulated, needs_emulator
from cases import Case, Fp8Case, check_decode, ints
from emulator import H100, emulating, machine

from sfi_cuda import ops

pytestmark = [needs_emulator, pytest.mark.emulated]


@pytest.mark.parametrize("form", ["dense", "scored", "indices", "packed"])
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_reads_are_few_wide_and_free_of_conflicts(form, dim):
    dense = form in ("dense", "scored")
    case = Case([4000, 2900], dim=dim, page_size=64)
    start = case.window(256)
    indices = case.indices(2052, below=start)
    packed = case.packed(indices)
    with emulating(multiprocessors=2, counting=True):
        if dense:
            (ops.dense_decode if form == "dense" else ops.scored_decode)(*case.args)
        elif form == "indices":
            ops.sparse_decode(*case.args, indices, start)
        else:
            ops.sparse_decode(*case.args, None, start, packed=packed)
        _, main, *others = machine.take_counts()

    tokens = 2 * sum(case.lengths) if dense else int(packed.lens.sum()) + 4 * 256
    needed = tokens * 2 * dim * 2 + (indices.nbytes if form == "indices" else 0)
    ratio = main.bytes_moved / needed
    whole = ratio + sum(c.bytes_moved for c in others) / needed
    print(f"\n{form} {dim}: main loop {ratio:.3f}x, with the kernels after it {whole:.3f}x")
    assert main.kernel == "attend"
    assert 1 <= ratio <= 1.05
    assert main.bytes_wide >= tokens * 2 * dim * 2
    assert main.bank_conflicts == 0
    # The evidence reads each fp32 logit once, and each score once.
    assert whole <= 1.05 + (form == "scored") * (4 + 1) * 4 / (2 * dim * 2)


@pytest.mark.parametrize("form", ["dense", "scored", "indices", "packed"])
@pytest.mark.parametrize(("dim", "v_dim"), [(64, None), (128, None), (256, None), (576, 512)])
def test_fp8_reads_its_codes_and_scales_once(form, dim, v_dim):
    case = Fp8Case([4000], dim=dim, v_dim=v_dim, page_size=64)
    start, args, own = case.window(256), (case.q, *case.stored), {"scales": case.scales}
    indices = case.indices(2052, below=start)
    beside = torch.empty(1, 2, 2052, case.scales.shape[3]).transpose(1, 2)
    packed = ops.pack_tokens(*case.stored, indices, **own, packed_scales=beside)
    with emulating(multiprocessors=1, counting=True):
        if form == "indices":
            ops.sparse_decode(*args, indices, start, **own)
        elif form == "packed":
            ops.sparse_decode(*args, None, start, packed=packed, **own, packed_scales=beside)
        else:
            getattr(ops, f"{form}_decode")(*args, **own)
        main = machine.take_counts()[1]
    tokens = 2 * 4000 if form in ("dense", "scored") else int(packed.lens.sum()) + 2 * 256
    needed = tokens * (dim + 4) * (1 if v_dim else 2) + (form == "indices") * indices.nbytes
    print(f"\nfp8 {form} {dim}: {main.bytes_moved / needed:.3f}x")
    # Memory comes in sectors of 32 bytes, so a gathered token brings its neighbours' scales along.
    along = (32 - 4 * case.scales.shape[3]) * int(packed.lens.sum()) * (form == "indices")
    assert needed <= main.bytes_moved <= 1.05 * needed + along
    assert main.bank_conflicts == 0


def test_heads_of_512_on_a_chip_with_little_shared_memory():
    with emulating(shared_bytes=100 << 10):
        check_decode(Emulated, "scored_decode", *Case([300], dim=512, dtype=torch.half).args)


def test_one_slow_row_of_128k_is_shared_by_all_multiprocessors():
    batch, heads, dim, length = 16, 4, 64, 2**17
    q = torch.randn(batch, 1, 4 * heads, dim).bfloat16()
    k, v = torch.randn(2, 8, 64, heads, dim).bfloat16()
    table = torch.randint(8, (batch, length // 64), dtype=torch.int32)
    lens, slow = ints([length] * batch), torch.arange(batch) == 5
    buffer = torch.randn(batch, 2052, heads, dim).bfloat16()
    packed = ops.Packed(buffer, buffer, ints([[2052] * heads] * batch))
    scores = torch.empty(batch, heads, length)
    with emulating(**H100, counting=True):
        ops.mixed_decode(q, k, v, table, lens, None, lens - 256, slow, scores, packed=packed)
        main = machine.take_counts()[1]

    # All blocks are resident at once, in equal numbers. However the chip places them, no
    # multiprocessor can get more than that many times the busiest block's work.
    work = torch.tensor([block.bytes for block in main.blocks]).double()
    print(f"\nbusiest of {len(work)} blocks: {work.max() / work.mean():.3f}x the mean")
    assert len(work) % H100["multiprocessors"] == 0
    assert work.max() <= 1.1 * work.mean()


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 512), (288, 256)])
def test_mla_reads_each_latent_once(dim, v_dim):
    case = Case([2000], heads=1, group=16, dim=dim, page_size=64)
    with emulating(multiprocessors=1, counting=True):
        ops.mla_dense_decode(case.q, case.k[:, :, 0], case.table, case.lens, v_dim)
        main = machine.take_counts()[1]
    merged = len(main.blocks) * 16 * v_dim * 4  # each block's part, in fp32
    assert 1 <= (main.bytes_moved - merged) / (2000 * dim * 2) <= 1.05
    assert main.bank_conflicts == 0


@pytest.mark.parametrize(("dim", "group"), [(64, 3), (128, 4), (128, 8), (576, 16)])
def test_the_scan_reads_the_sketch_once(dim, group):
    case = Case([8192 + 256], heads=1, group=group, dim=dim, page_size=64)
    args = (case.q, case.k, case.table, case.lens, case.sketch(fine=True), case.window(256))
    with emulating(counting=True):
        ops.scout_tokens(*args, 1536)
        scan, choose = machine.take_counts()
    size = 64 * 4 * ops.sketch_words(dim, fine=True)
    ratios = (f"{c.kernel} {c.bytes_moved / size:.3f}x" for c in (scan, choose))
    print(f"\n{dim}, {group} queries: {', '.join(ratios)}; {scan.bank_conflicts} conflicts")
    # Each block also reads the queries and the anchors' keys, which all but the first find in L2.
    anchors = 32 * dim * 2
    assert 1 <= (scan.bytes_fresh - anchors) / size <= 1.1
    assert scan.bytes_moved <= 1.1 * size + len(scan.blocks) * (group * 8 * dim * 2 + 4 * anchors)
