import pytest

from avo.evolve import edits

OLD = "import math\n\n\ndef run(x):\n    y = x\n    return y * 2\n"
NEW = "def run(x):\n    return x + x\n"
PARENT = {"kernel.py": OLD.encode(), "lib.c": b"int a = 1;\nint b = 1;\n"}


def diff(old, new, name=""):
    return f"{name}\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n"


def changed(reply, parent=PARENT, cut=False):
    candidate = edits.apply(reply, parent, "kernel.py", cut)
    return {name: content.decode() for name, content in candidate.items() if content != parent.get(name)}


@pytest.mark.parametrize(
    "reply",
    [
        f"Add.\n```python\n{NEW}```\nDone.",
        f"```\n{NEW}```",
        f"**kernel.py**:\r\n```py\r\n{NEW}```\r\n",
        f"```python:kernel.py\n{NEW}```",
        f"optimized_kernel.py\n```python\n{NEW}```",
        f"We use np.add, e.g. as here:\n```python\n{NEW}```",
        f"Before:\n```python\n{OLD}```\nAfter:\n```python\n{NEW}```\nUse:\n```python\nprint(run(1))\n```",
        f"```python\n{NEW}```\nIt was:\n```python\n{OLD}```\nRun kernel.py:\n```bash\npython kernel.py\n```",
        f"<think>\n```python\ndef run(x): 0\n```\n</think>\n```python\n{NEW}",
        "1. Step\n   ```python\n   def run(x):\n       return x + x\n   ```",
        NEW,
    ],
)
def test_a_rewrite_is_found_in_an_untidy_reply(reply):
    assert changed(reply) == {"kernel.py": NEW}


def test_several_files_and_new_ones():
    reply = f"```c\nint c;\n```\n```toml\n[lib]\n```\n### src/new.h\n```c\nint d;\n```\n```python\n{NEW}```"
    assert changed(reply) == {"lib.c": "int c;\n", "build.toml": "[lib]\n", "src/new.h": "int d;\n", "kernel.py": NEW}


@pytest.mark.parametrize(
    "reply",
    [
        diff("    y = x\n", "    y = +x\n"),
        diff("y = x\n", "y = +x\n", "kernel.py"),
        "```\n" + diff("= x\n", "= +x\n") + "```",
        "```diff\n--- a/kernel.py\n+++ b/kernel.py\n@@ -9,2 +9,2 @@\n def run(x):\n-    y = x\n+    y = +x\n```",
    ],
)
def test_diffs(reply):
    windows = {"kernel.py": b"\xef\xbb\xbf" + OLD.replace("\n", "\r\n").encode()}
    assert changed(reply) == changed(reply, windows) == {"kernel.py": OLD.replace("y = x", "y = +x")}


def test_a_diff_finds_its_file_and_can_add_one():
    reply = diff("int a = 1;\n", "") + diff("", "int z;\n", "z.h")
    assert changed(reply) == {"lib.c": "int b = 1;\n", "z.h": "int z;\n"}


@pytest.mark.parametrize(
    ("reply", "cut", "cause", "detail"),
    [
        ("It is optimal.", False, "no code", ""),
        ("```python\ndef run(x):\n    ret", True, "cut short", "--max-output"),
        (f"```python\n{NEW}```\nlib.c\n```c\nint", True, "cut short", "--max-output"),
        (diff("    y = x\n", "") + "<<<<<<< SEARCH\nimport", True, "cut short", "SEARCH"),
        (diff("    return y * 3\n", ""), False, "bad edit", "line 6 of kernel.py:\n    return y * 2"),
        (diff("= 1;\n", ""), False, "bad edit", "2 places"),
        (diff("", "x\n"), False, "bad edit", "empty"),
        (diff("", "x\n", "../up.py"), False, "bad edit", "cannot have a file"),
        (diff("", "x\n", "/tmp/up.py"), False, "bad edit", "cannot have a file"),
        (diff("", "x\n", "lib.c/in.h"), False, "bad edit", "cannot have a file"),
    ],
)
def test_replies_that_make_no_candidate(reply, cut, cause, detail):
    with pytest.raises(edits.Unusable) as caught:
        changed(reply, cut=cut)
    assert caught.value.cause == cause and detail in str(caught.value)


def test_a_reply_cut_after_its_code_is_used():
    assert changed(f"```python\n{NEW}```\nFor example:\n```python\nprint(ru", cut=True) == {"kernel.py": NEW}


def test_only_what_is_marked_changes():
    whole = "import math\n# EVOLVE-BLOCK-START\ndef f():\n    return {}\n# EVOLVE-BLOCK-END\n\ndef run():\n    f()\n"
    parent, wanted = {"kernel.py": whole.format(1).encode()}, {"kernel.py": whole.format(2)}
    unmarked = "".join(line for line in whole.format(2).splitlines(True) if "EVOLVE" not in line)
    for code in (whole.format(2).replace("math", "os"), "def f():\n    return 2\n", unmarked):
        assert changed(f"```python\n{code}```", parent) == wanted
    assert changed(diff("    return 1\n", "    return 2\n"), parent) == wanted
    with pytest.raises(edits.Unusable, match="outside"):
        changed(diff("import math\n", ""), parent)


def test_the_idea_is_the_prose():
    assert edits.idea(f"Here it is:\n```python\n{NEW}```\nIt adds\ninstead.\n\nBye now.") == "It adds instead."
    assert edits.idea("Drop y.\n" + diff("y = x\n", "", "kernel.py")) == "Drop y."
