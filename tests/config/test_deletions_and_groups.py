"""Words that start with ~ or +, and the keys and files of the user's own groups."""

import pytest

from runner.cli.args import is_override
from runner.cli.main import main
from runner.errors import ConfigError
from tests.planning import config, jobs

FILE = """
x-n: 1
tags: {my-tag: 1}
bench:
  my-bench: {kind: python, call: time.time, args: [1, 2], kwargs: {p: 1}, variants: {a: {}, b: {kwargs: {p: 2}}}}
"""
NO_HOME = "~no-such-user-here"


@pytest.fixture
def file(kernrig):
    return kernrig.write("f.yaml", FILE)


@pytest.mark.parametrize("word", ["~bench.my-bench.kwargs", "~tags.my-tag", "~x-n"])
def test_a_key_to_delete_may_have_a_hyphen(file, word):
    assert is_override(word)
    assert config(file, word)


@pytest.mark.parametrize(
    "line",
    [
        "plan {}/f.yaml",
        "plan --config-dir {}/conf",
        "plan output_dir={}/out",
        "list --config-dir {}/conf",
        "report {}/run",
        "report output_dir={}/out",
        "report -o {}/out.md",
        "import {}/log.txt",
        "ab {}/a.yaml seed=1",
    ],
)
def test_the_home_of_an_unknown_user_is_refused(kernrig, monkeypatch, capsys, line):
    monkeypatch.chdir(kernrig.folder)
    assert main(line.format(NO_HOME).split()) == 2
    assert f"there is no home folder {NO_HOME}" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["~x-n=1", "~tags.my-tag=1", "~bench.my-bench.args=[1,2]", "~seed=0", "~seed="])
def test_a_deletion_may_name_the_value(file, word):
    assert config(file, word) == config(file, word.partition("=")[0])


@pytest.mark.parametrize(
    "word", ["~x-n=2", "~x-n=true", "~tags.my-tag=2", "~bench.my-bench.args=[1]", "~bench.my-bench.kwargs.p=1"]
)
def test_but_not_another_value(file, word):
    with pytest.raises(ConfigError, match="has another value"):
        config(file, word)


def test_a_benchmark_is_not_deleted_as_a_choice(file):
    with pytest.raises(ConfigError, match=r"~bench\.NAME"):
        config(file, "~bench=my-bench")


@pytest.fixture
def with_card(kernrig):
    kernrig.write("card/a.yaml", "peak: 3\nspare: 1\nhalf: {low: 1}\nlow: ${.half.low}")
    kernrig.write("card/b.yaml", "peak: 4")
    text = "defaults: [card: a]\nbench: {b: {kind: python, call: time.time, axes: {n: '${card.peak}'}}}"
    return kernrig.write("c.yaml", text)


def test_a_group_is_deleted_only_by_its_own_choice(with_card):
    assert config(with_card, "~card=a", "bench.b.axes.n=1")
    with pytest.raises(ConfigError, match="card=b"):
        config(with_card, "~card=b", "bench.b.axes.n=1")


@pytest.mark.parametrize("word", ["card.peak=5", "card={peak:5}"])
def test_a_key_of_a_group_is_set_in_either_spelling(with_card, word):
    (job,) = jobs(with_card, word, "card.half.low=2")
    assert (job.config.bench["b"].axes, job.notices) == ({"n": 5}, ())


@pytest.mark.parametrize("word", ["card.peek=5", "card={peak:5,peek:5}"])
def test_a_key_of_a_group_that_nothing_refers_to_gets_a_notice(with_card, word):
    (notice,) = jobs(with_card, word)[0].notices
    assert "no ${card.peek} refers to it" in notice


def test_benchmarks_that_a_subfolder_would_hide_are_refused(kernrig):
    kernrig.write("sub/base.yaml", FILE)
    with pytest.raises(ConfigError, match=r"base\.yaml.*sub/base@_global_"):
        config(kernrig.write("top.yaml", "defaults: [sub/base, _self_]"))
    assert list(config(kernrig.write("top.yaml", "defaults: [sub/base@_global_, _self_]")).bench) == ["my-bench"]


def test_settings_that_a_subfolder_hides_get_a_notice(kernrig):
    kernrig.write("sub/base.yaml", "rounds: 3")
    (notice,) = jobs(kernrig.write("top.yaml", "defaults: [sub/base, _self_]"), "bench=barrier")[0].notices
    assert "sub/base@_global_" in notice
    text = "defaults: [sub/base, _self_]\nrounds: ${sub.rounds}"
    assert jobs(kernrig.write("top.yaml", text), "bench=barrier")[0].notices == ()


@pytest.mark.parametrize(
    "word",
    ["+hydra.job.env_set={A:1.10,B:b}", "hydra.job.env_set={A: 1.10, B: 'b'}", "+hydra.job={env_set:{A:'1.10',B:b}}"],
)
def test_hydras_variables_may_be_given_as_a_mapping(word):
    assert config("bench=barrier", word).env == {"A": "1.10", "B": "b"}


@pytest.mark.parametrize("word", ["hydra.job.env_set={MY_TOKEN:hunter2 (}", "hydra.job={env_set:{MY_TOKEN:hunter2}}"])
def test_hydras_refusal_shows_no_secret(word):
    try:
        shown = str(jobs("bench=barrier", word)[0].notices)
    except ConfigError as refusal:
        shown = str(refusal)
    assert "hunter2" not in shown
