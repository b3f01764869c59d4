"""The manual's commands run, its YAML is valid, its links lead somewhere, and its tables follow the code."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import runner
from runner import api
from runner.cli.args import COMMANDS, Parser
from runner.cli.main import find_command, main
from runner.results.records import Result, RunInfo
from runner.warning_codes import WARNINGS, consequence_of, summary_of
from tests.conftest import QUICK
from tests.folders import all_reduce, make_run
from tests.generated_pages import DOCS, GENERATED, WARNING_HEADINGS, up_to_date
from tests.planning import machine, plan

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs/recipes.md"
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


def command_of(words):
    return find_command(words)[0].__name__.rpartition(".")[2]


def briefly(words):
    given = {word.partition("=")[0] for word in words}
    extra = [word for word in QUICK if word.partition("=")[0] not in given]
    return [*words, *{"run": extra, "ab": [*extra, "--max-rounds=2"]}.get(command_of(words), [])]


# The tutorial has a test of its own.
@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "tutorial.md"], ids=lambda page: page.name)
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
        needs_gpu = finished.results and all(result.status == "skipped" for result in finished.results)
        allowed = {0, 1} if "may exit 1" in line else {1} if "exits 1" in line or needs_gpu else {0}
        assert finished.exit_code in allowed, line


def test_the_recipes_plan_for_gpus(kernrig, monkeypatch):
    """Also those that cannot run here, since they need a GPU, a profiler or a cluster."""
    monkeypatch.chdir(kernrig.folder)
    shutil.copytree(ROOT / "examples", "examples")
    for text in blocks(RECIPES, "yaml"):
        kernrig.write(text.splitlines()[0].removeprefix("# "), text)
    kernrig.write("replay.yaml", "{kind: collective, op: all_reduce, size: 1KiB}")  # stands for what `import` writes
    commands = re.findall(r"\bkernrig (.*)", "".join(blocks(RECIPES, "sh") + blocks(RECIPES, "console")))
    commands += re.findall(r"^- \*\*.*?`[^`]*kernrig ([^`]*)`.*\]\(docs/", PAGES[0].read_text(), re.MULTILINE)
    planned = 0
    for line in commands:
        words = shlex.split(line, comments=True)
        parse(words, monkeypatch)
        if command_of(words) in ("run", "plan"):
            given = [Path(word) if word.endswith(".yaml") else word for word in words if word != "plan"]
            assert plan(*given, on=[machine(gpus=8, host=host) for host in "ab"]), line
            planned += 1
    assert planned > len(blocks(RECIPES, "yaml"))


def test_the_readme_shows_the_shipped_example():
    for language in ("python", "yaml"):
        name, _, text = blocks(PAGES[0], language)[0].partition("\n")
        assert (ROOT / name.removeprefix("# ")).read_text().endswith(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("name", GENERATED)
def test_what_is_generated_is_up_to_date(name):
    # pytest would take minutes to tell how two long strings differ.
    is_current = (DOCS / name).read_text() == up_to_date(name)
    assert is_current, "run: python -m tests.generated_pages"


def test_the_manual_lists_every_warning_under_its_consequence():
    parts = dict(part.split("\n", 1) for part in (DOCS / "warnings.md").read_text().split("\n## "))
    listed = {}
    for consequence, heading in WARNING_HEADINGS.items():
        listed |= dict.fromkeys(re.findall(r"^\| `(\w+)`", parts[heading], re.MULTILINE), consequence)
    assert listed == {code: consequence_of(code) for code in WARNINGS}


def test_a_warnings_summary_can_stand_in_for_its_code():
    summaries = [summary_of(code) for code in WARNINGS]
    assert len(set(summaries)) == len(summaries)
    assert [summary for summary in summaries if not re.fullmatch(r"[\w' %]{10,45}", summary)] == []
    assert summary_of("late_rank:3") == "a rank is steadily late"
    assert summary_of("of_a_plugin:x") == "of_a_plugin:x"


def test_the_manual_lists_every_flag_that_a_command_helps_with(capsys):
    rows = re.findall(r"^\| `kernrig ?([a-z]*)(.*)", (DOCS / "reference.md").read_text(), re.MULTILINE)
    assert [command for command, _ in rows] == ["", *COMMANDS]
    for command, row in rows:
        with pytest.raises(SystemExit):
            main([*command.split(), "--help"])
        options = re.search(r"^options:\n((?: .*\n)+)", capsys.readouterr().out, re.MULTILINE)[1]
        flags = re.findall(r"^  (?:-\w+(?: \S+)?, )?(--[\w-]+)", options, re.MULTILINE)
        assert {*re.findall(r"`(--[\w-]+)`", row), "--help"} == set(flags), command


def test_the_manual_names_every_stored_field():
    page = (DOCS / "results.md").read_text()
    assert [name for name in (*RunInfo.model_fields, *Result.model_fields) if f"`{name}`" not in page] == []


def test_the_python_examples_run(measure, capsys, monkeypatch):
    run, ab = api.run, api.ab

    def quick(request):
        return replace(request, overrides=[*request.overrides, *QUICK])

    monkeypatch.setattr(api, "run", lambda request, *listener, **options: run(quick(request), *listener, **options))
    monkeypatch.setattr(api, "ab", lambda a, b, **options: ab(quick(a), quick(b), **options))
    for code in blocks(RECIPES, "python") + blocks(ROOT / "docs/python.md", "python"):
        exec(code, {})
    assert capsys.readouterr().out.endswith("slower\n")
