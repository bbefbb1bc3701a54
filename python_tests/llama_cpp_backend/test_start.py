"""Settings, and a llama.cpp that the back end was not built for."""

import dataclasses
import re
import subprocess
import sys

import ggml
import pytest

from sfi_cuda import Config


@pytest.mark.parametrize(
    "settings",
    [{}, {"budget": 512}, {"budget": 96, "block_size": 16}, {"scout": 0, "dense_until": 9000}],
    ids=str,
)
def test_the_defaults_are_those_of_config(settings):
    """In a process of its own, since each line is logged once."""
    text = ", ".join(f"{name} = {value}" for name, value in settings.items())
    code = f"import ggml, os; os.environ['SFI_SETTINGS'] = {text!r}\n"
    code += "ggml.call('backend_init_by_name', b'SFI', None)"
    folder = ggml.Path(__file__).parent
    log = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    c, numbers = Config(**settings), re.findall(r"\d+", log.stderr.partition(" with ")[2])
    assert [int(x) for x in numbers] == [c.budget, c.scouted, c.recent, c.dense_limit]


def test_each_field_of_config_is_taken_or_refused_by_name(start, capfd):
    refused = {
        field.name
        for field in dataclasses.fields(Config)
        if not start(f"{field.name}={field.default}").handle
    }
    assert refused == {"min_fast_steps", "prefill_queries", "cache_dtype", "prompt_budget"}
    assert set(re.findall(r"has no setting (\w+)", capfd.readouterr().err)) == refused


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budget", "'budget' is not of the form name=value"),
        ("budget=0", "budget is '0', but must be an integer from 1"),
        ("budget=2k", "budget is '2k'"),
        ("budget=99999999999", "budget is '99999999999'"),
        ("budget=512;recent=64", "budget is '512;recent=64'"),
        ("recent=none", "recent is 'none'"),
        ("pack=1", "must be true or false"),
        ("budget=64,scout=65", "is 65, but must be from 0 to 64"),
        ("block_size=7", "no multiple of block_size"),
        ("alpha=nan", "alpha is nan"),
        ("bugdet=1", "no setting bugdet, only: alpha"),
    ],
)
def test_a_bad_setting_stops_the_start(start, capfd, text, cause):
    assert not start(text).handle
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "does not export ggml_version"),
        (
            'char* ggml_version() { return "0.0.1"; } char* ggml_op_name() { return "ADD"; }',
            "this one has ggml 0.0.1. Build it again",
        ),
    ],
)
def test_another_ggml_is_refused(tmp_path, source, cause):
    main = f"""int main() {{
      void* (*init)() = dlsym(dlopen("{ggml.BACKEND}", RTLD_NOW), "ggml_backend_init");
      return init() != 0;
    }}"""
    library, program = tmp_path / "libother.so", tmp_path / "program"
    source = f"#include <dlfcn.h>\n{source}\n{main}"
    subprocess.run(
        ["cc", "-xc", "-", "-shared", "-fPIC", "-o", library], input=source.encode(), check=True
    )
    subprocess.run(["cc", library, "-o", program], check=True)
    done = subprocess.run([program], capture_output=True, text=True)
    assert (done.returncode, cause in done.stderr) == (0, True), done.stderr
