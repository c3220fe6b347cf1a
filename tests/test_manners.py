import os
import re
import subprocess
import sys

import pytest
from conftest import avo
from typer.testing import CliRunner

from avo.cli import app
from avo.errors import UsageError
from avo.text import printable
from avo.views.live import Screen


@pytest.fixture
def runs(home):
    for name in ("softmax", "gemm"):
        (home / "memory" / name).mkdir(parents=True)
        (home / "memory" / name / "journal.jsonl").touch()


def test_help_imports_nothing_heavy_and_begins_with_run():
    output = avo("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.M))
    heavy = {"torch", "anthropic", "openai", "mcp", "pydantic", "numpy", "git", "jinja2", "plotly", "ray", "rich"}
    assert "typer" in imported and not imported & heavy
    assert "Search:\n  run " in output


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("rep", ["report"]),
        ("report ", ["gemm", "softmax"]),
        ("status s", ["softmax"]),
        ("run --from g", ["gemm"]),
        ("run --task mha_h", ["mha_hopper"]),
        ("judge gqa_c", ["gqa_cpu"]),
        ("call gemm ben", ["benchmark"]),
        ("kb se", ["search"]),
    ],
)
def test_completion(runs, words, offered):
    asked = {"_AVO_COMPLETE": "complete_bash", "COMP_WORDS": f"avo {words}", "COMP_CWORD": str(words.count(" ") + 1)}
    assert CliRunner().invoke(app, env=asked, prog_name="avo").output.split() == offered


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("reprot gemm", "report"),
        ("report gemm --outptu x", "--output"),
        ("watch sofmax", "softmax"),
        ("judge MHA_CPU", "mha_cpu"),
        ("call gemm benchmrak", "benchmark"),
    ],
)
def test_a_slip_is_bad_usage_and_gets_a_suggestion(runs, words, meant):
    result = CliRunner().invoke(app, words.split())
    assert result.exit_code == 2 or isinstance(result.exception, UsageError)
    assert re.search(f"(Did you mean|Possible options:) '?{meant}", f"{result.output}{result.exception}")


def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "avo", "tasks"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize(("terminal", "no_colour", "coloured"), [("1", "", True), ("1", "1", False), ("", "", False)])
def test_colour_is_for_a_terminal_that_wants_it(capsys, monkeypatch, terminal, no_colour, coloured):
    for name, value in {"FORCE_COLOR": terminal, "NO_COLOR": no_colour, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    Screen().say("[bold]failed\x1b[2J", "red")
    assert capsys.readouterr().out == ("\x1b[31m[bold]failed\x1b[0m\n" if coloured else "[bold]failed\n")


def test_control_codes_go_whole():
    noisy = "\x1b]0;title\x07a\x1b]8;;file:///x\x1b\\b\x1b]8;;\x1b\\\x1b[1;31mc\x1b(B\x1b[m\r\x08\x9b\u202e\td\n"
    assert printable(noisy) == "abc\td\n"
