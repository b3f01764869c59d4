"""The tutorial works as written: its files and commands are taken from the page."""

import re
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

PAGE = Path(__file__).parent.parent / "docs/tutorial.md"
TIME = r"[\d.]+ [nµm]?s\b"


def outline(output):
    """The words of an output without its figures, which differ from one machine to the next."""
    output = re.sub(r"(?m)^ *(-[- ]*|Results: .*)$| Results: .*", "", output)
    output = re.sub(r"(?m)^  (These explain|This explains) .*(\n +\S.*)+", "why", output)  # its smaller rows vary
    output = re.sub(r"(?m)^faster .*(\n +\S.*)+", lambda verdict: " ".join(verdict[0].split()), output)  # it is folded
    output = re.sub(r"; [\d.]+ times faster", "", output)  # which only a large gain gets
    output = re.sub(r"(?m);\s+(warns\s+of|side\s+[AB]:).*", "", output)  # on a busy machine
    output = re.sub(rf"{TIME}|[\d.]+ [KM]iB|[\d.]+[%x×]|\d+ rounds", "#", output)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    # What a wrong answer says has random values in it, and is folded to the terminal's width.
    return [line for line in lines if line and not re.search(r"values of result differ|^atol |^Tensors: ", line)]


@pytest.mark.slow
def test_the_tutorial_from_top_to_bottom(kernrig):
    ran = []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        if language in ("python", "yaml"):
            kernrig.write(text.splitlines()[0].removeprefix("# "), text)
            continue
        for command in re.findall(r"^(?:\$ )?kernrig (?!ui$)(.*)", text, re.MULTILINE):
            done = kernrig(*shlex.split(command, comments=True), code=int("# exits 1" in command))
            ran.append(done.stdout + done.stderr)
            shown = outline(text)[1:] if language == "console" else []
            assert [line for line in shown if line not in outline(ran[-1])] == [], ran[-1]
            if language == "sh":
                curves, with_curves = ran[-1], kernrig.latest

    assert len(ran) == 7
    assert "of 16,369 values of result differ" in ran[1] and "Tensors: outputs/" in ran[1]
    assert "Failure: run `kernrig ui" in ran[1]
    assert re.search(r"% +aten::sum .* 1 -> 0 ", ran[-1])
    assert "Curves: run `kernrig ui" in curves
    assert (with_curves / "report.html").is_file()
    with closing(sqlite3.connect(kernrig.folder / "outputs/mlflow.db")) as store:
        query = "SELECT name FROM runs JOIN tags USING (run_uuid) WHERE key = 'kernrig.run' AND value = ?"
        names = [name for (name,) in store.execute(query, [with_curves.name])]
    assert sorted(name.split()[0] for name in names) == ["plain", "running"]
