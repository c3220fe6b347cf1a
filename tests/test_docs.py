"""Every `avo` command in the README and the docs parses: its command, its options and its number of arguments."""

import re
import shlex
from itertools import takewhile

import pytest
import typer
from conftest import ROOT
from markdown_it import MarkdownIt

from avo.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
# At the start, or after a separator, a variable, a folder or a word that runs another command.
PROGRAM = re.compile(
    r"(?:^ *(?:\$ )?|[;&|] +|-- |\b[A-Z_]+=\S* |\b(?:nohup|exec|srun) |\S*bin/)(?:avo|python3? -m avo(\.agent)?) +"
)
CLI = typer.main.get_command(app)


def commands(markdown):
    """Each with whether it is whole. In running text, or with an ellipsis, a command may leave out arguments."""
    for block in MarkdownIt("commonmark").enable("table").parse(markdown):
        fenced = block.type in ("fence", "code_block")
        spans = [child.content for child in block.children or () if child.type == "code_inline"]
        for line in block.content.replace("\\\n", " ").splitlines() if fenced else spans:
            for found in PROGRAM.finditer(line):
                words = shlex.shlex(re.sub(r"[][…]|\.\.\.| \d(?=>)", " ", line[found.end() :]), None, True, True)
                words.whitespace_split = True
                arguments = list(takewhile(lambda word: not re.fullmatch(r"[;&|<>()]+", word), words))
                yield ["run"] * bool(found[1]) + arguments, fenced and "…" not in line


def problem(words, whole):
    command = CLI
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return f"no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    parser = command.make_parser(typer.Context(command, **command.context_settings))
    try:
        values, extra, _ = parser.parse_args([*words] if whole else [*words, "VALUE"])
    except Exception as error:  # noqa: BLE001 - Typer does not export Click's errors
        return str(error)
    if extra and extra != ["VALUE"]:
        return f"too many arguments: {extra}"
    given = {name for name, value in values.items() if isinstance(value, str | list | tuple) and value}
    missing = [each.name for each in command.params if each.required and each.name not in given]
    return f"missing: {missing}" if whole and missing and "--help" not in words else None


def problems(markdown):
    return [(shlex.join(words), found) for words, whole in commands(markdown) if (found := problem(words, whole))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_parse(page):
    assert not problems(page.read_text())


@pytest.mark.parametrize(
    "markdown",
    [
        "Use `avo reprot RUN`.",
        "| a |\n|---|\n| `avo log RUN [--all]` |",
        "```sh\ncd x && avo report\n```",
        "```sh\nAVO_HOME=x avo status a b  # two\n```",
        "```ini\nExecStart=/opt/bin/avo run --task t \\\n  --days 7\n```",
        "    python -m avo.agent --hours",
        "`avo kb find`",
    ],
)
def test_a_wrong_command_is_found(markdown):
    assert len(problems(markdown)) == 1
