import codecs
import io
import itertools
import re
import zipfile
from pydoc_data.topics import topics
from unittest import mock

import matplotlib
import pytest
import torch
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from pypdf import PdfWriter
from pypdf.annotations import FreeText
from pypdf.generic import NameObject, NullObject, TextStringObject

from sfi_cuda import ops
from sfi_cuda._native import kernels
from sfi_cuda._selftest.workload import Heads
from sfi_cuda._tools.cli import check, main
from sfi_cuda._tools.documents import read_document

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
    ("text", "encoding"),
    [
        ("crème", "cp1252"),
        ("It\u2019s £5.", "cp1252"),
        ("Zoë says “hi”", "cp1252"),
        ("Größe und Übermaß", "cp1252"),
        ("Привет, как дела? Это тестовый документ.", "cp1251"),
        ("これは日本語の文書です。", "shift_jis"),
        ("# coding: latin-1\né", "utf-8"),
        ("a" * 300_000 + "é", "utf-8"),
        ("Line of text.\n" * 30_000 + "Le garçon a mangé une crème.", "cp1252"),
        ("Line of text.\n" * 30_000 + "Привет, как дела? Это тестовый документ.", "cp1251"),
        ("Wczoraj poszedłem do sklepu, żeby kupić chleb i masło, ale był już zamknięty.", "cp1250"),
    ],
    ids=lambda x: ascii(x[:12]),
)
def test_older_encodings_are_read_and_named(tmp_path, capsys, text, encoding):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_document(str(tmp_path / "text")) == text
    assert ("is read as" in capsys.readouterr().err) == (encoding != "utf-8")


def pdf_of(*pages):
    file = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(file) as pdf:
        for text in pages:
            (page := Figure()).text(0.1, 0.5, text)
            pdf.savefig(page)
    return file.getvalue()


def test_a_pdf_gives_its_text_and_names_its_scans(tmp_path, capsys):
    (path := tmp_path / "no suffix").write_bytes(pdf_of("Crème is dear.", "", "It shuts at six."))
    assert read_document(str(path)).split() == ["Crème", "is", "dear.", "It", "shuts", "at", "six."]
    assert "give no text: 2." in capsys.readouterr().err
    path.write_bytes(pdf_of(""))
    with pytest.raises(ValueError, match="PDF without text"):
        read_document(str(path))


def test_a_pdf_gives_what_was_typed_into_it(tmp_path):
    writer = PdfWriter(clone_from=io.BytesIO(pdf_of("Name of the boat:")))
    fields = [{"/T": "boat", "/V": "Marigold"}, {"/T": "empty"}]
    fields += [{"/T": "paid", "/V": "/Yes", "/AS": "/Yes"}, {"/T": "late", "/AS": "/Off"}]
    for field in fields:
        values = {
            k: NameObject(x) if x[0] == "/" else TextStringObject(x) for k, x in field.items()
        }
        writer.add_annotation(0, values | {"/Subtype": NameObject("/Widget")})
    writer.add_annotation(0, FreeText(text="Signed, Ilse", rect=(0, 0, 9, 9)))
    writer.pages[0].annotations.append(NullObject())
    writer.write(tmp_path / "form.pdf")
    typed = read_document(str(tmp_path / "form.pdf")).splitlines()[1:]
    assert typed == ["[field boat: Marigold]", "[field paid: Yes]", "Signed, Ilse"]


def run_of(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def read_docx(path, body, footnote=""):
    site, kinds = "http://schemas.openxmlformats.org", "officeDocument/2006/relationships"
    names = f'xmlns:w="{site}/wordprocessingml/2006/main" xmlns:r="{site}/{kinds}" '
    names += f'xmlns:a="{site}/drawingml/2006/main"'

    def relations(**targets):
        each = (f'Id="{n}" Type="{site}/{kinds}/{n}" Target="{x}"' for n, x in targets.items())
        listed = "".join(f"<Relationship {x}/>" for x in each)
        return f'<Relationships xmlns="{site}/package/2006/relationships">{listed}</Relationships>'

    with zipfile.ZipFile(path, "w") as file:
        file.writestr("_rels/.rels", relations(officeDocument="word/document.xml"))
        file.writestr(
            "word/document.xml", f"<w:document {names}><w:body>{body}</w:body></w:document>"
        )
        if footnote:
            own = relations(footnotes="footnotes.xml", image="media/image1.png")
            file.writestr("word/_rels/document.xml.rels", own)
            note = f'<w:footnote w:id="1"><w:p>{run_of(footnote)}</w:p></w:footnote>'
            file.writestr("word/footnotes.xml", f"<w:footnotes {names}>{note}</w:footnotes>")
    return read_document(str(path))


def test_a_docx_gives_its_paragraphs_and_tables(tmp_path):
    body = f"<w:p>{run_of('Crème &amp; tea')}</w:p>"
    body += f"<w:tbl><w:tr><w:tc><w:p>{run_of('at six')}</w:p></w:tc></w:tr></w:tbl>"
    assert read_docx(tmp_path / "a.docx", body) == "Crème & tea\n\nat six"


def test_a_docx_gives_what_its_author_sees(tmp_path, capsys):
    body = f"<w:moveFrom>{run_of('It is due. ')}</w:moveFrom>{run_of('The fee is ')}"
    body += "<w:del><w:r><w:delText>4</w:delText><w:tab/></w:r></w:del>"
    body += "<w:r><w:rPr><w:vanish/></w:rPr><w:t>only </w:t></w:r>"
    body += f"<w:ins>{run_of('----9.00----.')}</w:ins><w:moveTo>{run_of(' It is due.')}</w:moveTo>"
    body += '<w:r><w:footnoteReference w:id="1"/></w:r>'
    body += '<w:r><w:drawing><a:blip r:embed="image"/></w:drawing></w:r>'
    text = read_docx(tmp_path / "a.docx", f"<w:p>{body}</w:p>", "In euros.")
    assert text == "The fee is ----9.00----. It is due.[footnote 1]\n\n[footnote 1] In euros."
    assert "images of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (codecs.BOM_UTF8, [], "is empty"),
        (b" \n", [], "is empty"),
        ("Zoë\nà côté".encode()[:-1], [], "invalid byte in line 2"),
        (rb"{\rtf1 a}", [], "is RTF"),
        (b"%PDF-1.7\nno more", [], "PDF that is damaged"),
        (b"PK\3\4 no more", [], "no readable .docx"),
        (b"\xd0\xcf\x11\xe0\xa1", [], "save it as .docx"),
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
    monkeypatch.setattr(check, "_HEADS", {64: None, 288: 256})
    monkeypatch.setattr(check, "_CONTEXTS", [2560])
    assert main(["check", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert out.count(" ok ") == 46
    assert re.search(r"layer_step:scouted +bfloat16 +ok +\S+ +\d+ +\S+\n", out)
    assert re.search("use (dense_until=2560|budget=None)", out)

    right = ops.topk_blocks
    monkeypatch.setattr(ops, "topk_blocks", lambda *args: right(*args).flip(2))
    linear = kernels._linear
    monkeypatch.setattr(kernels, "_linear", lambda *args: 1.1 * linear(*args))
    assert main(["check", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 6


def test_each_comparison_can_fail_check(capsys, monkeypatch):
    cpu = torch.device("cpu")
    names = [*check.errors(cpu, torch.float32, 64, [200, 72]), "layer_step:fp8", "linear"]
    monkeypatch.setattr(check, "_TOKENS", 512)
    monkeypatch.setattr(check, "timer", lambda *_: lambda: 1.0)
    for wrong, error in zip(names, itertools.cycle([1.01, torch.inf, torch.nan])):
        errors = dict.fromkeys(names, 0.5) | {wrong: error}
        # Only the last head is wrong.
        monkeypatch.setattr(
            check,
            "errors",
            lambda *a, e=errors: {x: e[x] if a[2] == 576 else 0.5 for x in names[:-2]},
        )
        monkeypatch.setattr(check, "fp8_error", lambda *_, e=errors: e["layer_step:fp8"])
        monkeypatch.setattr(check, "linear_error", lambda *_, e=errors: e["linear"])
        assert main(["check", "--device", "cpu"]) == 1
        out = capsys.readouterr().out
        assert set(re.findall(r"(\S+) +\S+ +WRONG", out)) == {wrong}
        assert "All kernels are right" not in out


@pytest.mark.parametrize(
    ("gains_from", "advice"), [(3000, "dense_until=3072"), (9000, "budget=None")]
)
def test_check_advises_the_first_length_at_which_sparse_steps_gain(gains_from, advice, monkeypatch):
    monkeypatch.setattr(check, "_CONTEXTS", contexts := [2560, 3072, 4096])
    times = ({"fast": gains_from - 100, "slow": gains_from + 3600, "dense": n} for n in contexts)
    machine = mock.Mock(device=torch.device("cpu"), interleave=lambda *_: next(times))
    assert advice in check._break_even(Heads(2, 1, 16), 1, machine)


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "meta"])
def test_a_device_that_is_not_there(capsys, device):
    assert main(["check", "--device", device]) == 2
    assert f"--device is '{device}'" in capsys.readouterr().err
