import pytest
import regex
import torch
from cases import ints

from sfi_cuda import _C, Config, reference


@pytest.mark.parametrize("least", [0, 3, 8, 20])
@pytest.mark.parametrize("absent", [None, "tokens", "counts"])
def test_schedule(backend, least, absent):
    config = Config(sink=2, recent=10, budget=20, min_fast_steps=least, max_fast_steps=8)
    lens, left, tokens, counts = (
        torch.randint(*x, (300,)).int() for x in ((25, 45), (0, 9), (-2, 7), (0, 3))
    )
    options = {"tokens": tokens, "boundaries": torch.arange(5) % 2 == 0, "counts": counts}
    options.pop(absent, None)
    actual = backend.ops.schedule_step(lens, left, config, **options)
    assert all(map(torch.equal, actual, reference.schedule_step(lens, left, config, **options)))
    assert actual.slow.any()


def test_a_row_through_its_steps(backend):
    config = Config(sink=0, recent=1, budget=1, min_fast_steps=2, max_fast_steps=4)
    left, kinds = ints([0]), ""
    for length, word in enumerate("aaa..a.aaaaaa.", 1):
        token = {"tokens": ints([word == "."]), "boundaries": torch.tensor([False, True])}
        slow, fast, _, left = backend.ops.schedule_step(ints([length]), left, config, **token)
        kinds += "S" if slow else "f" if fast else "-"
    assert kinds == "--SfffSffffSff"


@pytest.mark.parametrize("text", [".", '."', "?) ", "a\nb", "。」", "!**", ";\r", "！"])  # noqa: RUF001
def test_boundaries(text):
    assert _C.is_boundary(text.encode())


@pytest.mark.parametrize("text", ["", " ", '"', ".com", ",", ":)", "、", ".\0"])
def test_other_tokens(text):
    assert not _C.is_boundary(text.encode())


def test_every_sentence_terminal_of_unicode_is_a_boundary():
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    ours = {x for x in characters if _C.is_boundary(f"a{x}) ".encode())} - {";", "\n"}
    # A later Unicode may add some, which is no fault until the table is generated again.
    assert ours <= set(regex.findall(r"\p{Sentence_Terminal}", "".join(characters)))
    assert len(ours) == 172
    # Devanagari, Arabic, Urdu, Armenian, Ethiopic, Burmese and Brahmi.
    assert set("\u0964\u061f\u06d4\u0589\u1362\u104b\U00011047") <= ours


@pytest.mark.parametrize("text", [b"\xa5\xa4", b"\xe0\xa5", b"\xc0\xae", b"\xf0\xa5\xa4", b".\x80"])
def test_broken_utf_8_is_no_boundary(text):
    assert not _C.is_boundary(text)
