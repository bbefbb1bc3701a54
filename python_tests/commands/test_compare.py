"""`sfi-cuda compare`. Speeds reach its verdict only as given numbers here."""

import json
from pathlib import Path
from unittest import mock

import pytest

from sfi_cuda import Config, Stats
from sfi_cuda._core import sparse
from sfi_cuda._tools.ask import comparison
from sfi_cuda._tools.ask.answer import Answer
from sfi_cuda._tools.ask.comparison import Outcome, Result, contains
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
        arguments = [talker, tmp_path / "prompts", "--max-new-tokens=6", *options, "--out", out]
        status = main(["compare", *map(str, arguments)])
        return capsys.readouterr(), json.loads(out.read_text()) if status == 0 else status

    return run


def texts(result):
    return [{mode: x["text"] for mode, x in own["modes"].items()} for own in result["prompts"]]


def test_a_file_as_people_save_it_gives_the_clean_ones_result(compare):
    (out, _), clean = compare("\n".join(LINES).encode())
    assert "Verdict: too short to gain." in out
    assert [len(set(own.values())) for own in texts(clean)] == [1, 1, 1]
    assert [own["modes"]["sfi"]["right"] for own in clean["prompts"]] == [None] * 3  # all are cut
    assert out.count("cut off") == 12
    _, array = compare(json.dumps(list(map(json.loads, LINES)), indent=2).encode("utf-16"))
    assert texts(array) == texts(clean)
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
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', "a part that is no text"),
        ('{"prompt": "a", "tools": [{"name": "gauge"}]}', "leaves out the tools"),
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
    with mock.patch(
        "sfi_cuda._tools.ask.verdict._MOST_MEAN_KL", 1e-3
    ):  # Random weights care little.
        (out, _), result = compare(LONG.encode(), *options)
    assert result["verdict"] == "use budget=None"
    assert "diverges at token" in out
    assert "SFI loses badly on Who" in out
    assert "Dense:" in out


def test_every_sparse_step_of_the_dense_answer_counts(compare, talker):
    """They begin after 280 dense steps, which must not dilute them, and outlast the shared text."""
    Path(talker, "generation_config.json").write_text('{"suppress_tokens": [256]}')  # its end
    options = ["--max-new-tokens=320", "--budget=1", "--recent=2", "--set=dense_until=298"]
    _, result = compare(b'"Hi"', *options)
    (own,) = result["prompts"]
    sparse = own["kl"][own["modes"]["sfi"]["stats"]["dense_steps"] :]
    assert len(own["kl"]) == 319 > own["modes"]["sfi"]["shared_tokens"] + 10 > 280
    assert sparse[1] > 1e-4 > max(own["kl"][:270])
    assert result["kl"] == pytest.approx(sum(sparse) / len(sparse))
    assert result["verdict"] == "use budget=None"


def test_sampling_noise_is_shown_and_is_no_loss(compare):
    _, result = compare(LINES[0].encode(), "--temperature=1")
    (own,) = texts(result)
    assert own["stock"] == own["dense"] == own["sfi"] != own["dense again"]
    assert result["kl"] == 0


def test_fp8_is_judged_even_in_dense_mode(compare):
    _, result = compare(LINES[0].encode(), "--budget=none", "--set=cache_dtype=fp8")
    assert result["kl"] > 0


def test_a_sparse_prompt_is_judged_against_a_dense_one(compare, monkeypatch):
    for name in ("SINK", "WINDOW", "DENSE_END", "BLOCK"):
        monkeypatch.setattr(sparse, name, 4)
    _, result = compare(LINES[0].encode(), "--budget=none", "--set=prompt_budget=4")
    assert result["prompts"][0]["kl"][0] > 1e-6


def test_the_results_never_replace_the_prompts(talker, document, capsys):
    assert main(["compare", talker, document, "Why?", "--out", document]) == 2
    assert "holds the prompts" in capsys.readouterr().err


def test_an_interrupted_run_leaves_the_former_results(compare, tmp_path):
    (tmp_path / "out.json").write_text("former")
    with mock.patch.object(comparison, "compare", side_effect=KeyboardInterrupt):
        assert compare(LINES[0].encode())[1] == 130
    assert (tmp_path / "out.json").read_text() == "former"


def result(
    name="line 1", speed=20, first=0.1, memory=100, fast_steps=9, kl=(0.01,) * 50, right="yyyy"
):
    """`right` is by mode: yes, no, or cut off. Dense mode decodes at 10 tokens a second."""
    figures = {"stock": (5, 0.1, 150), "dense": (10, 0.1, 100), "sfi": (speed, first, memory)}
    figures["dense again"] = figures["dense"]
    modes = {}
    for (mode, (rate, wait, size)), mark in zip(figures.items(), right, strict=True):
        timing = {"tokens_per_s": rate, "first_token_s": wait}
        answer = Answer(tokens=[0] * 11, stats=Stats(fast_steps=fast_steps), **timing)
        modes[mode] = Outcome(answer, size, {"y": True, "n": False}.get(mark))
    return Result(name, right != "----", modes, list(kl))


@pytest.mark.parametrize(
    ("odd", "choice", "says"),
    [
        ({}, "use SFI", "1.83x dense mode's speed and 3.50x the stock speed, with 1.00x"),
        ({}, "use SFI", "Use sfi_cuda.patch(model, budget=512)."),
        ({"kl": [0.001] * 99 + [3], "right": "----"}, "use budget=None", "badly on line 9"),
        ({"kl": [0.06] * 9}, "use budget=None", "again with --budget 1024"),
        ({"kl": [0] * 49 + [0.3], "right": "yyny"}, "use budget=None", "right answer on: line 9"),
        ({"kl": [0] * 49 + [0.3], "right": "yycy"}, "use budget=None", "cut off"),
        ({"right": "yycy"}, "use budget=None", "Counted as wrong"),
        ({"right": "yynn"}, "use SFI", "4 of 5 correctly"),
        ({"right": "cccc"}, "use SFI", "Not scored, since an answer was cut off"),
        ({"first": 2.6}, "too short to gain", "1.00x dense mode's speed"),
        ({"memory": 200}, "too short to gain", "2.00x dense mode's memory"),
    ],
)
def test_one_prompt_of_five_can_decide(odd, choice, says):
    own = verdict([result()] * 4 + [result("line 9", **odd)], Config(budget=512))
    assert (own.choice, says in " ".join(own.reasons)) == (choice, True)


def test_neither_noise_nor_short_prompts_decide():
    def choice(results):
        return verdict(results, Config()).choice

    good, flipped = result(), result(right="yyny")  # Its texts part at a near tie.
    assert choice([good] * 199 + [flipped]) == "use SFI"
    assert choice([good] * 190 + [flipped] * 10) == "use budget=None"
    assert choice([result(right="yyyn"), result(right="ynyy"), flipped, flipped]) == "use SFI"
    assert choice([good] + [result(speed=10, fast_steps=0)] * 40) == "use SFI"
    assert choice([result(speed=None, fast_steps=0)]) == "too short to gain"


@pytest.mark.parametrize("disturbed", ["dense", "dense again"])
def test_one_slow_dense_run_is_no_gain(disturbed):
    own = result(speed=10)
    own.modes[disturbed].answer.tokens_per_s = 5
    advice = verdict([own], Config())
    assert advice.choice == "too short to gain"
    assert "1.00x dense mode's speed" in advice.reasons[0]


def test_the_verdict_says_what_it_has_not_seen():
    few, many = (" ".join(verdict([result(right="----")] * n, Config()).reasons) for n in (1, 5))
    assert "was not checked" in few
    assert ("evidence is thin" in few, "evidence is thin" in many) == (True, False)


def test_the_verdicts_ratio_is_the_tables(compare):
    (out, _), stored = compare(LINES[0].encode(), "--budget=200", "--recent=64", "--sink=4")
    seconds = {mode: x["request_s"] for mode, x in stored["prompts"][0]["modes"].items()}
    assert all(f"| {x:.2f} " in out for x in seconds.values())
    dense = min(seconds["dense"], seconds["dense again"])
    ours = dense if stored["verdict"] == "use budget=None" else seconds["sfi"]
    assert f"{seconds['stock'] / ours:.2f}x the stock speed" in stored["reason"]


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
