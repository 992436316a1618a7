import re
import shlex
from pathlib import Path

import pytest

from tests.docs.markdown import DOCS_DIRECTORY, read_code_blocks, read_prose

TUTORIAL_PATH = DOCS_DIRECTORY / "tutorial.md"
REDUCED_SIZES = {"--train-houses": 1, "--val-houses": 1, "--routes": 1, "--config.train.steps": 2}


def read_reduced_commands():
    script = "".join(read_code_blocks(TUTORIAL_PATH, "sh"))
    for flag, value in REDUCED_SIZES.items():
        assert f"`{flag}`" in read_prose(TUTORIAL_PATH), f"the page must say that {flag} is reduced"
        script, match_count = re.subn(rf"{re.escape(flag)}[ =]\d+", f"{flag}={value}", script)
        assert match_count == 1, flag
    return [shlex.split(line) for line in script.splitlines()]


@pytest.mark.slow
def test_tutorial_commands_produce_a_report(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for program, *arguments in read_reduced_commands():
        assert program == "adageo"
        result = cli.json(*arguments)

    expert_run, policy_run = result["runs"]
    assert expert_run["sr"] == 100
    assert policy_run["complete"] and policy_run["recordings"]["embedded"] == 3
    assert result["comparisons"][0]["episodes"] == 3  # 1 route, with 3 instructions
    assert Path("report/index.html").is_file()
    assert any(Path("runs/policy/logs").iterdir())
