import codecs
import re
from pydoc_data.topics import topics

import pytest

from sfi_cuda import ops
from sfi_cuda._native import kernels
from sfi_cuda._tools.cli import check, main
from sfi_cuda._tools.cli.document import read_document

TEXT = "Zoë's café opened in 1923.\n\nIt sells 茶.\n"
CRLF = TEXT.replace("\n", "\r\n")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        CRLF.encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("é", "e\u0301").encode(),
        codecs.BOM_UTF16_LE + CRLF.encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
    ],
)
def test_every_encoding_gives_the_same_text(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_document(str(tmp_path / "text")) == TEXT.strip()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, [], "No such file"),
        (b" \n", [], "is empty"),
        ("café au lait".encode("latin-1"), [], "not UTF-8 or UTF-16"),
        (b"\0\0\0\0", [], "not a text file"),
        (b"plain text, then a stray byte\n\n\0", [], "not a text file"),
        ("他是一个人。一天".encode("utf-16-le"), [], "UTF-16"),
        (b"text", ["--budget", "0"], "budget is 0"),
        (b"text", ["--max-new-tokens", "0"], "--max-new-tokens is 0"),
    ],
)
def test_bad_input(tmp_path, capsys, data, options, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    assert main(["generate", SMOL, str(tmp_path / "text"), "Why?", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.real_model
def test_a_document_beyond_the_context(tmp_path, capsys):
    (tmp_path / "text").write_text("word " * 9000)
    assert main(["generate", SMOL, str(tmp_path / "text"), "Why?"]) == 2
    assert re.search(r"have 90\d\d tokens .* context is 8192", capsys.readouterr().err)


@pytest.mark.real_model
def test_generate_and_compare(tmp_path, capsys):
    text = topics["try"][:2000]
    (tmp_path / "unix").write_bytes(text.encode())
    (tmp_path / "windows").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    options = ["What is an except clause?", "--budget=64", "--recent=64", "--max-new-tokens=12"]

    assert main(["generate", SMOL, str(tmp_path / "unix"), *options]) == 0
    answer, report = capsys.readouterr()
    assert len(answer.split()) > 4
    assert "100% |" in report
    assert re.search(r"tokens/s, read \d\d% of the KV cache \([1-9]\d* fast", report)

    assert main(["generate", SMOL, str(tmp_path / "windows"), *options, "--compare"]) == 0
    answers, report = capsys.readouterr()
    assert answers.startswith(answer)
    assert len(answers) > len(answer) + 10
    assert report.count("tokens/s") == 2


def test_check_passes_and_can_fail(capsys, monkeypatch):
    monkeypatch.setattr(check, "_TOKENS", 1024)
    assert main(["check", "--device", "cpu"]) == 0
    assert capsys.readouterr().out.count(" ok ") == 43

    right = ops.topk_blocks
    monkeypatch.setattr(ops, "topk_blocks", lambda *args: right(*args).flip(2))
    linear = kernels._linear
    monkeypatch.setattr(kernels, "_linear", lambda *args: 1.1 * linear(*args))
    assert main(["check", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 6


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "meta"])
def test_a_device_that_is_not_there(capsys, device):
    assert main(["check", "--device", device]) == 2
    assert f"--device is '{device}'" in capsys.readouterr().err
