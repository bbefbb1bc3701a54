"""`sfi-cuda compare`. Speeds reach its verdict only as given numbers here."""

import json
from unittest import mock

import pytest

from sfi_cuda import Stats
from sfi_cuda._tools.ask import comparison
from sfi_cuda._tools.ask.comparison import MODES, Outcome, contains
from sfi_cuda._tools.ask.reader import Answer
from sfi_cuda._tools.ask.verdict import verdict
from sfi_cuda._tools.cli import main

LONG = "The cat sat on the mat. A dog ran by. " * 8
LINES = [
    json.dumps(LONG),
    json.dumps({"prompt": "Zoë\u2028says hi", "expected": [7, "nowhere"]}, ensure_ascii=False),
    json.dumps({"messages": [{"role": "user", "content": LONG + "Who?"}], "id": 3}),
]


@pytest.fixture
def compare(talker, tmp_path, capsys):
    def run(data, *options):
        (tmp_path / "prompts").write_bytes(data)
        out = tmp_path / "out.json"
        arguments = [talker, tmp_path / "prompts", *options, "--max-new-tokens=6", "--out", out]
        status = main(["compare", *map(str, arguments)])
        return capsys.readouterr(), json.loads(out.read_text()) if status == 0 else status

    return run


def texts(result):
    return [{mode: x["text"] for mode, x in own["modes"].items()} for own in result["prompts"]]


def test_a_file_as_people_save_it_gives_the_clean_ones_result(compare):
    (out, _), clean = compare("\n".join(LINES).encode())
    assert "Verdict: too short to gain." in out
    assert [len(set(own.values())) for own in texts(clean)] == [1, 1, 1]
    assert [own["modes"]["sfi"]["right"] for own in clean["prompts"]] == [None, False, None]
    _, saved = compare(("\r\n" + "\r\n \r\n".join(LINES) + "\r\n").encode("utf-8-sig"))
    assert texts(saved) == texts(clean)
    assert [own["name"] for own in saved["prompts"]] == ["line 2", "line 4", "line 6"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'prompt': 1}", "not JSON"),
        ('{"text": "a"}', 'either "prompt" or "messages"'),
        ('""', "not empty"),
        ('[{"role": "User", "content": "a"}]', "a role is 'User'"),
        ('{"prompt": "a", "Expected": "b"}', "would be ignored"),
        ('[{"role": "assistant", "content": "a"}]', "last message is an answer"),
        ('[{"role": "user"}]', '"messages" must be'),
        ('[{"role": "tool", "content": "a"}]', "refuses the messages: no tools"),
        ('{"prompt": "a", "expected": {}}', '"expected" must be'),
        ('"\\ud800"', "not valid Unicode"),
        (json.dumps("a" * 2047), "context is 2048"),
        ("[" * 99999, "recursion"),
    ],
    ids=lambda x: x[:20],
)
def test_a_bad_line_is_named_before_any_work(compare, line, message):
    (_, err), status = compare(f"\n{LINES[0]}\n{line}".encode())
    assert status == 2
    assert "line 3: " in err
    assert message in err
    assert "Loading" not in err


def test_a_budget_that_loses_is_advised_against(compare):
    options = [
        "--budget=1",
        "Who sat?",
        "--expected=cat",
        "Who ran?",
        "--expected=dog",
        "--recent=1",
        "--sink=0",
    ]
    with mock.patch("sfi_cuda._tools.ask.verdict._MOST_KL", 1e-3):  # Random weights care little.
        (out, _), result = compare(LONG.encode(), *options)
    assert result["verdict"] == "use budget=None"
    assert "parts at token" in out
    assert "Dense:" in out


def test_sampling_noise_is_shown_and_is_no_loss(compare):
    _, result = compare(LINES[0].encode(), "--temperature=1")
    (own,) = texts(result)
    assert own["stock"] == own["dense"] == own["sfi"] != own["dense again"]
    assert result["kl"] == 0


def test_fp8_is_judged_even_in_dense_mode(compare):
    _, result = compare(LINES[0].encode(), "--budget=none", "--set=cache_dtype=fp8")
    assert result["kl"] > 0


def test_the_results_never_replace_the_prompts(talker, document, capsys):
    assert main(["compare", talker, document, "Why?", "--out", document]) == 2
    assert "holds the prompts" in capsys.readouterr().err


def test_an_interrupted_run_leaves_the_former_results(compare, tmp_path):
    (tmp_path / "out.json").write_text("former")
    with mock.patch.object(comparison, "compare", side_effect=KeyboardInterrupt):
        assert compare(LINES[0].encode())[1] == 130
    assert (tmp_path / "out.json").read_text() == "former"


@pytest.mark.parametrize(
    ("speed", "fast_steps", "kl", "right", "choice"),
    [
        (20, 9, 0.01, (1, 1, 1, 1), "use SFI"),
        (20, 9, 0.01, (1, 1, 0, 0), "use SFI"),
        (20, 9, 0.01, (1, 1, 0, 1), "use budget=None"),
        (20, 9, 0.2, (1, 1, 1, 1), "use budget=None"),
        (10.2, 9, 0.01, (1, 1, 1, 1), "too short to gain"),
        (20, 0, 0, (1, 1, 1, 1), "too short to gain"),
        (None, 0, 0, (1, 1, 1, 1), "too short to gain"),
    ],
)
def test_verdicts(speed, fast_steps, kl, right, choice):
    assert verdict([outcomes((5, 10, speed, 10), fast_steps, kl, right)]).choice == choice


def outcomes(speeds, fast_steps=9, kl=0, right=(1, 1, 1, 1)):
    def outcome(rate, is_right):
        answer = Answer(tokens=[0] * 10, tokens_per_s=rate, stats=Stats(fast_steps=fast_steps))
        return Outcome(answer, 0, bool(is_right), kl=(kl,))

    return dict(zip(MODES, map(outcome, speeds, right), strict=True))


def test_neither_noise_nor_short_prompts_decide():
    speeds = (5, 10, 20, 10)
    good, lost = outcomes(speeds), outcomes(speeds, right=(1, 1, 0, 1))
    unsteady = [outcomes(speeds, right=(1, a, 1, 1 - a)) for a in (0, 1)]
    assert verdict([good] * 199 + [lost]).choice == "use SFI"
    assert verdict([good] * 190 + [lost] * 10).choice == "use budget=None"
    assert verdict(unsteady + [lost] * 2).choice == "use SFI"
    assert verdict([good] + [outcomes((5, 10, 10, 10), 0)] * 40).choice == "use SFI"
    assert "the stock model is the fastest" in verdict([outcomes((40, 20, 22, 20))]).reason


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is  NEW\nYork.", "new york"),
        ("答案是北京。", "北京"),
        ("是42。", "42"),
        ("3-5, or 5.0", "5"),
    ],
)
def test_right_answers(text, expected):
    assert contains(text, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("120", "12"), ("3.14", "3"), ("3.14", "14"), ("-5", "5"), ("1,000", "1"), ("тепло", "пл")],
)
def test_wrong_answers(text, expected):
    assert not contains(text, expected)
