"""What users of Hydra expect: groups, resolvers, callbacks, and a config in each run's folder."""

import os

import pytest

from runner.config.stored import as_yaml, dump_config, repeatable
from runner.errors import ConfigError
from tests.planning import config, jobs, names
from tests.support.shipped import ROOT

BARE = "kind: python\ncall: builtins.print\n"


@pytest.fixture
def conf(kernrig):
    kernrig.write("conf/experiment/small.yaml", "# @package _global_\ndefaults: [{bench: copy}]\nseed: 5")
    kernrig.write("conf/experiment/settings.yaml", "# @package _global_\nseed: 6")
    kernrig.write("conf/card/big.yaml", "peak: 900")
    kernrig.write("conf/card/small.yaml", "peak: 100")
    kernrig.write("conf/measure/mine.yaml", "samples: 4")
    kernrig.write("conf/device/lab.yaml", "# @package _global_\ndevice: cpu")
    return {"config_dirs": (kernrig.folder / "conf",)}


@pytest.mark.parametrize("word", ["+experiment=small", "experiment=small"])
def test_an_experiment_brings_its_benchmarks_and_settings(conf, word):
    chosen = config(word, **conf)
    assert (list(chosen.bench), chosen.seed) == (["copy"], 5)
    assert config(word, "seed=9", **conf).seed == 9


def test_an_experiment_of_settings_alone_applies_to_the_smoke_suite(conf):
    chosen = config("+experiment=settings", **conf)
    assert "matmul" in chosen.bench and chosen.seed == 6


def test_measure_is_a_group_that_beats_suites_and_experiments_but_no_single_key(conf):
    assert config("measure=quick").bench["copy"].measure.budget_s == 0.1
    assert config("measure.budget=3s", "measure=quick").bench["copy"].measure.budget_s == 3
    assert config("measure=mine", **conf).measure.samples == 4
    shipped = {"config_dirs": (ROOT / "examples/conf",)}
    assert config("+experiment=nightly", **shipped).measure.budget_s == 10
    assert config("measure=quick", "+experiment=nightly", **shipped).measure.budget_s == 0.1


def test_a_groups_values_can_be_referred_to_replaced_and_swept(kernrig, conf):
    text = "defaults: [{card: big}]\nbench: {b: {kind: python, call: time.time, axes: {n: '${card.peak}'}}}"
    file = kernrig.write("b.yaml", text)
    assert names(file, **conf) == ["b[n=900]"]
    assert names(file, "card=small", **conf) == ["b[n=100]"]
    assert names(file, "card.peak=5", **conf) == ["b[n=5]"]
    assert names(file, "card=glob(*)", multirun=True, **conf) == ["b[n=900,card=big]", "b[n=100,card=small]"]


def test_deleting_measure_gives_the_defaults_and_a_variable_stays_text(kernrig):
    assert config(kernrig.write("m.yaml", "measure: {budget: 9s}"), "~measure").measure.budget_s == 1
    assert config("hydra.job.env_set.V=1.10").env == {"V": "1.10"}


def test_an_unknown_option_is_refused_with_the_nearest(conf):
    with pytest.raises(ConfigError, match=r"no experiment named 'smal'\. Did you mean 'small'"):
        config("+experiment=smal", **conf)


def test_an_axis_or_a_setting_keeps_its_name_beside_a_folder_of_that_name(kernrig, conf):
    assert names(kernrig.write("b.yaml", BARE + "axes: {card: x}"), "card=big", **conf) == ["b[card=big]"]
    assert (config("device=all", **conf).device, config("device=lab", **conf).device) == ("all", "cpu")


@pytest.mark.parametrize(
    "text", [BARE + "axes: {n: '${x-s.n}'}", "bench: {b: {kind: python, call: time.time, axes: {n: '${x-s.n}'}}}"]
)
def test_an_x_key_is_interpolated_and_overridden(kernrig, text):
    file = kernrig.write("b.yaml", f"x-s: {{n: 3}}\nx-unused: '${{..nowhere}}'\n{text}")
    assert (names(file), names(file, "x-s.n=4")) == (["b[n=3]"], ["b[n=4]"])
    assert jobs(file, "x-s.n=4")[0].notices == ()
    assert "x-typo=1 has no effect" in jobs(file, "x-typo=1")[0].notices[0]


def test_hydras_resolvers_work_and_now_stands_still_for_a_sweep(kernrig):
    text = "tags: {cwd: '${hydra:runtime.cwd}', job: '${hydra:job.num}', at: '${now:%H%M%S%f}'}"
    tags = [job.config.tags for job in jobs(kernrig.write("t.yaml", text), "seed=1,2,3", multirun=True)]
    assert [(own["cwd"], own["job"]) for own in tags] == [(os.getcwd(), str(number)) for number in range(3)]
    assert len({own["at"] for own in tags}) == 1


@pytest.mark.parametrize(
    ("text", "words", "notice"),
    [
        ("hydra: {run: {dir: x}}", (), "hydra.run.dir has no effect in kernrig. Use output_dir="),
        ("hydra: {job: {chdir: true}}", (), "hydra.job.chdir has no effect"),
        ("defaults: [{override hydra/job_logging: disabled}]", (), "hydra/job_logging has no effect"),
        ("hydra: {sweeper: {params: {seed: '1,2'}}}", (), "hydra.sweeper has no effect without -m"),
        ("seed: 1", ("hydra.verbose=true",), "argument hydra.verbose=true has no effect"),
        ("hydra: {job: {chdir: false, env_set: {A: b}}}", (), None),
    ],
)
def test_a_hydra_key_that_does_nothing_gets_a_notice(kernrig, text, words, notice):
    (job,) = jobs(kernrig.write("h.yaml", text), *words)
    assert [notice in text for text in job.notices] == [True] if notice else job.notices == ()


CALLBACK = """
from hydra.experimental.callback import Callback

class Note(Callback):
    def __init__(self, log):
        self.log = log
    def note(self, *words):
        with open(self.log, "a") as log:
            print(*words, file=log)
    def on_run_start(self, config, **_): self.note("run")
    def on_run_end(self, config, **_): self.note("run ended")
    def on_multirun_start(self, config, **_): self.note("sweep")
    def on_multirun_end(self, config, **_): self.note("sweep ended")
    def on_job_start(self, config, **_): self.note("job", config.hydra.job.num, config.seed)
    def on_job_end(self, config, job_return, **_):
        self.note(job_return.status.name, job_return.return_value.results[0].status)
"""
CALLED_BACK = """
bench: {b: {kind: python, call: os.environ.__getitem__, args: ["'FOO'"]}}
hydra:
  callbacks: {note: {_target_: noting.Note, log: calls.log}}
  job: {env_set: {FOO: "job ${hydra:job.num}"}}
"""


@pytest.mark.parametrize(
    ("words", "calls"),
    [
        ((), ["run", "job 0 0", "COMPLETED ok", "run ended"]),
        (("-m", "seed=3,4"), ["sweep", "job 0 3", "COMPLETED ok", "job 1 4", "COMPLETED ok", "sweep ended"]),
    ],
)
def test_callbacks_are_called_and_env_set_reaches_the_workers(measure, kernrig, monkeypatch, words, calls):
    monkeypatch.syspath_prepend(kernrig.write("noting.py", CALLBACK).parent)
    measure(kernrig.write("c.yaml", CALLED_BACK), *words)
    assert (kernrig.folder / "calls.log").read_text().splitlines() == calls


def test_ab_calls_back_round_the_run_and_each_side(measure, kernrig, monkeypatch):
    monkeypatch.syspath_prepend(kernrig.write("noting.py", CALLBACK).parent)
    measure("ab", "seed=3", "seed=4", kernrig.write("c.yaml", CALLED_BACK), "--max-rounds=1")
    calls = ["run", "job 0 3", "job 1 4", "COMPLETED ok", "COMPLETED ok", "run ended"]
    assert (kernrig.folder / "calls.log").read_text().splitlines() == calls


def test_a_callback_that_cannot_be_made_stops_the_run_before_it_begins(measure, kernrig):
    with pytest.raises(ConfigError, match=r"hydra\.callbacks: .*absent\.Note"):
        measure(kernrig.write("c.yaml", CALLED_BACK.replace("noting", "absent")))
    assert not (kernrig.folder / "outputs").exists()


def test_a_runs_own_config_repeats_it_and_holds_no_secret(measure, kernrig, monkeypatch):
    kernrig.write("deep/f.py", "import os\ndef f(*_): assert os.environ['MY_TOKEN'] == 'swordfish-123'")
    text = r"""
        bench:
          a:
            kind: python
            description: 'costs \${nothing}'
            axes: {v: ["3.10"], n: 1}
            variants: {first: {call: "f.py:f", args: [v]}, second: {setup: time.time}, third: {call: "f.py:f"}}
          b: {kind: collective, op: all_gather, size: 64, world_size: 1}
    """
    words = ("variant=[first,third]", "n=[2,3]", "op=all_reduce", "env.MY_TOKEN=swordfish-123")
    first = measure(kernrig.write("deep/a.yaml", text), *words)
    kept = {path.name: path.read_text() for path in (first.path / ".hydra").iterdir()}
    assert "swordfish" not in str(kept) and "- n=[2,3]" in kept["overrides.yaml"]
    monkeypatch.setenv("MY_TOKEN", "swordfish-123")
    again = measure(first.path / ".hydra/config.yaml", quick=False)
    assert [result.case for result in again.results] == [result.case for result in first.results]
    assert (again.path / ".hydra/config.yaml").read_text() == kept["config.yaml"]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_examples_stored_config_plans_to_the_same_cases(kernrig, example):
    if "hydra" in example.read_text():
        pytest.skip("a sweep, whose jobs each have a config of their own")
    stored = kernrig.write("config.yaml", as_yaml(repeatable(dump_config(config(example)))))
    assert names(stored) == names(example)


@pytest.mark.parametrize(
    ("text", "word", "name"),
    [
        (BARE + "axes: {n: 1, k: '${.n}'}", "n=5", "b[n=5,k=5]"),
        (BARE + "axes: {n: 1, k: '${bench.b.axes.n}'}", "bench.b.axes.n=5", "b[n=5,k=5]"),
        ("kind: collective\nop: all_reduce\nsize: 64\naxes: {k: '${..size}'}", "size=128", "k=128"),
    ],
)
def test_an_override_of_an_axis_reaches_what_refers_to_that_axis(kernrig, text, word, name):
    (case,) = names(kernrig.write("b.yaml", text), word)
    assert name in case
