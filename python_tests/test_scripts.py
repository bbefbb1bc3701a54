"""The scripts install only into the checkout's own environment."""

import os
import shutil
import subprocess
import venv
from pathlib import Path

import pytest


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_relocated_checkout_installs_nothing(tmp_path, relocate):
    checkout, log = tmp_path / "first", tmp_path / "pip.log"
    shutil.copytree(Path(__file__).parents[1] / "scripts", checkout / "scripts")
    venv.create(checkout / ".venv", symlinks=True)
    for pip in (checkout / ".venv/bin/pip", tmp_path / "pip"):  # its own, and the system's
        pip.write_text(f'#!/bin/sh\necho "$0" >>"{log}"\n')
        pip.chmod(0o755)

    def set_up(folder):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = ["bash", folder / "scripts/env.sh"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    assert set_up(checkout).returncode == 0
    refusal = set_up(Path(relocate(checkout, tmp_path / "second")))
    assert (refusal.returncode, "was moved or copied" in refusal.stderr) == (1, True)
    assert log.read_text() == f"{checkout}/.venv/bin/pip\n"
