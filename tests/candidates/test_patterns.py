"""A `*` in a variant's path makes a candidate of each file."""

from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from runner.config.stored import as_yaml, dump_config, repeatable
from runner.errors import ConfigError
from tests.planning import config, jobs

HEAD = "kind: python\ntensors: {x: {shape: [4]}}\nargs: [x]\nvariants:\n  ref: {call: 'ref.py:f'}\n"


def project(folder, files, variant="{call: 'c/*.py:f'}", head=HEAD):
    for name in ["ref.py", *files]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("def f(x): return x\n")
    (folder / "b.yaml").write_text(f"{head}  tries: {variant}\n")
    return folder / "b.yaml"


def variants(*words):
    return config(*words).bench["b"].variants


def test_each_file_is_a_candidate_in_natural_order(tmp_path):
    file = project(tmp_path, ["c/c10.py", "c/c2.py", "c/.hidden.py", "c/__init__.py", "c/d.py/x", "c/notes.txt"])
    made = variants(file)
    assert [(name, one.candidate) for name, one in made.items()] == [("ref", False), ("c2", True), ("c10", True)]
    assert made["c10"].call == f"{tmp_path}/c/c10.py:f"


def test_selecting_and_overriding(tmp_path):
    file = project(tmp_path, ["c/007.py", "c/7.py", "c/a,b.py", "c/true.py"])
    assert list(variants(file, "variant=tries")) == ["007", "7", "a,b", "true"]
    assert list(variants(file, "variant=[ref,007]")) == ["ref", "007"]
    assert list(variants(file, "variant=['007',7,'a,b',true]")) == ["007", "7", "a,b", "true"]
    made = variants(file, "bench.b.variants.tries.measure.samples=7")
    assert [one.measure.samples for one in made.values()] == [None, 7, 7, 7, 7]


def test_stars_as_folders_and_in_several_keys(tmp_path):
    files = [f"t/{name}/{file}" for name in "ab" for file in ("op1.cpp", "k1.cu")]
    made = variants(project(tmp_path, files, "{call: 't/*/op*.cpp:f', source: ['t/*/k*.cu', t/a/k1.cu]}"))
    assert list(made) == ["ref", "a-1", "b-1"]
    assert made["b-1"].source == (f"{tmp_path}/t/b/k1.cu", f"{tmp_path}/t/a/k1.cu")


def test_the_references_file_is_no_candidate_unless_it_holds_one(tmp_path):
    (job,) = jobs(project(tmp_path, ["a.py"], "{call: '*.py:f'}"))
    assert list(job.config.bench["b"].variants) == ["ref", "a"]
    assert "ref.py is no candidate" in job.notices[0]
    file = project(tmp_path, ["c/a.py", "c/b.py"], "{call: 'c/*.py:g'}", HEAD.replace("ref.py", "c/a.py"))
    assert list(variants(file)) == ["ref", "b"]
    (tmp_path / "c/a.py").write_text("def f(x): return x\ng = f\n")
    assert list(variants(file)) == ["ref", "a", "b"]


@pytest.mark.parametrize(
    ("files", "variant", "problem"),
    [
        ([], "{call: 'c/*.py:f'}", "no candidate's file matches"),
        (["c/ref.py"], "{call: 'c/*.py:f'}", "'ref', and so is another variant"),
        (["c/tries.py"], "{call: 'c/*.py:f'}", "'tries', and so is another variant"),
        (["c/a-b/c.py", "c/a/b-c.py"], "{call: 'c/*/*.py:f'}", "'a-b-c', and so is /"),
        (["c/a.py"], "{call: 'c/**/a.py:f'}", "one `\\*` for each level"),
        (["c/a.py"], "{setup: 'c/*.py:f', args: null}", "only in the `call`, `module` or `source`"),
        (["c/a.py"], "{call: 'c/a.py:f*'}", "does not name a function"),
        (["c/a\n.py"], "{call: 'c/*.py:f'}", "Rename it"),
        (["c/a.py", "c/b.py"], "{call: 'c/*.py:f', args: [y]}", "'y'"),
    ],
)
def test_a_mistake_is_told_once_with_its_line(tmp_path, files, variant, problem):
    with pytest.raises(ConfigError, match=rf"^\S*b.yaml:6: bench.b.variants.tries.*{problem}") as raised:
        variants(project(tmp_path, files, variant))
    assert "\n" not in str(raised.value)


ODD = st.text("ab07 ,=[]{}$*?'\"#:\\é-", min_size=1, max_size=5)


@settings(max_examples=15, phases=[Phase.generate])
@given(home=ODD.filter(lambda text: "${" not in text), names=st.sets(ODD, min_size=1, max_size=4))
def test_any_name_stays_text_also_in_the_stored_config(tmp_path_factory, home, names):
    folder = tmp_path_factory.mktemp("odd") / home
    first = config(project(folder, [f"c/{name}.py" for name in names]))
    calls = {name: one.call for name, one in first.bench["b"].variants.items()}
    assert calls == {"ref": f"{folder}/ref.py:f"} | {name: f"{folder}/c/{name}.py:f" for name in names}
    (folder / "c/later.py").write_text("")
    Path(folder, "again.yaml").write_text(as_yaml(repeatable(dump_config(first))))
    assert {name: one.call for name, one in variants(folder / "again.yaml").items()} == calls


def test_candidates_are_screened_unless_the_user_says_how_long_to_sample(tmp_path):
    file = project(tmp_path, ["c/a.py"])
    assert [one.measure.screen for one in variants(file).values()] == [None, True]
    for word in ("measure.budget=1s", "measure.screen=false", "measure.leaders=0", "bench.b.require=time_us<5"):
        assert variants(file, word)["a"].measure.screen is False
