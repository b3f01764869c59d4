"""The manual's commands run, its YAML is valid, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import runner
from runner.cli.arguments import Parser
from runner.cli.main import find_command
from tests.conftest import QUICK
from tests.folders import all_reduce, make_run
from tests.planning import plan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What needs something that only the reader has: a run or file of theirs, a server, a browser, a cluster, a profiler.
ONLY_PARSED = re.compile(r"(?<![\w.=])(RUN|LOG|OLD|NEW|FILE)\b|://|\bui\b|slurm|=nsys|=ncu|cuda:\d")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class Parsed(Exception):
    pass


def parse(words, monkeypatch):
    read = Parser.read

    def read_and_stop(*arguments):
        raise Parsed(read(*arguments))

    with monkeypatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(Parser, "read", read_and_stop)
        runner.run(*words)


def briefly(words):
    command = find_command(words)[0].__name__.rpartition(".")[2]
    given = {word.partition("=")[0] for word in words}
    extra = [word for word in QUICK if word.partition("=")[0] not in given]
    return [*words, *{"run": extra, "ab": [*extra, "--max-rounds=2"]}.get(command, [])]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_yaml(page, measure, kernrig, monkeypatch):
    shutil.copytree(ROOT / "examples", kernrig.folder / "examples")
    for text in blocks(page, "yaml"):
        named = re.match(r"# (\S+\.yaml)", text)
        assert plan(kernrig.write(named[1] if named else "block.yaml", text))
    if page.name == "results.md":
        measure("bench=barrier")
    else:
        make_run(kernrig.folder / "outputs", all_reduce())
    for line in re.findall(r"^\$ kernrig\b(.*)", "".join(blocks(page, "console")).replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)
        if ONLY_PARSED.search(line):
            parse(words, monkeypatch)
            continue
        finished = runner.run(*briefly(words))
        needs_gpu = finished.results and all("GPU" in str(result.reason) for result in finished.results)
        allowed = {0, 1} if "may exit 1" in line else {1} if "exits 1" in line or needs_gpu else {0}
        assert finished.exit_code in allowed, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
