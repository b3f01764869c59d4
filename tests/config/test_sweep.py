"""Composition, overrides and sweeps."""

import contextlib
import copy
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.benchmark import built_in_specs
from runner.config.job import Job, resolve
from runner.config.origins import Node, Origins
from runner.config.request import Request
from runner.config.schema import Config
from runner.config.stored import dump_config, load_config
from runner.config.sweep import Jobs
from runner.errors import ConfigError
from runner.plan.planner import plan_job
from tests.planning import config, jobs, machine, names

OWN = """
    measure: {samples: 5, budget: 2s}
    bench:
      one:
        kind: python
        call: code/f.py:f
        measure: {samples: 7}
        axes: {n: [1, 2]}
        points: [{model: 8B, width: 1}, {model: 70B, width: 2}]
        variants:
          first: {}
          second: {kind: collective, op: barrier, measure: null}
      two: {kind: python, call: torch.sum, description: "${seed}"}
"""


@pytest.fixture
def own(kernrig):
    kernrig.write("project/code/f.py", "def f(): pass")
    return kernrig.write("project/config.yaml", OWN)


def test_the_root_file_and_the_schema_have_the_same_defaults():
    made = config("bench=barrier")
    assert made.model_copy(update={"bench": {}, "output_dir": "outputs"}).model_dump() == Config().model_dump()


def test_the_default_is_the_smoke_suite():
    assert config().bench.keys() == config("suite=smoke").bench.keys() >= {"matmul", "all_reduce"}
    assert list(config("bench=copy,barrier").bench) == list(config("bench=[copy,barrier]").bench) == ["copy", "barrier"]


def test_the_command_line_beats_the_benchmark_which_beats_the_root(own):
    def samples(*overrides):
        bench = config(own, *overrides).bench
        return [whole.measure.samples for whole in (*bench["one"].variants.values(), bench["two"])]

    assert samples() == [7, 5, 5]
    assert samples("measure.samples=9") == [9, 9, 9]
    assert samples("measure.samples=9", "bench.two.measure.samples=3") == [9, 9, 3]
    assert config(own).bench["one"].measure.budget_s == 2


def test_paths_are_relative_to_their_file_and_interpolation_sees_overrides(own):
    bench = config(own, "seed=4").bench
    assert bench["one"].call == f"{own.parent}/code/f.py:f"
    assert bench["two"].description == "4"


def test_overrides_select_among_benchmarks_variants_and_points(own):
    assert names(own, "bench=one", "variant=first", "model=70B", "n=5") == ["one[n=5,model=70B,width=2,variant=first]"]


def test_a_file_can_build_on_built_ins_and_its_neighbours(kernrig):
    kernrig.write("base.yaml", "defaults:\n  - /bench: copy\nrounds: 3\n")
    path = kernrig.write("top.yaml", "defaults: [base, {suite: smoke}, {override profile: off}]\nseed: 2\n")
    made = config(path)
    assert (made.rounds, made.seed, made.profile.mode) == (3, 2, "none")
    assert {"copy", "matmul"} <= made.bench.keys()


def test_a_users_file_wins_over_the_built_in_of_its_name(kernrig):
    kernrig.write("mine/bench/matmul.yml", "matmul: {kind: collective, op: barrier}")
    assert config("bench=matmul", config_dirs=(kernrig.folder / "mine",)).bench["matmul"].kind == "collective"


def test_text_stays_as_typed():
    made = config(
        "bench=barrier", "env.NCCL_IB_HCA=mlx5_0,mlx5_1", "env.NCCL_SOCKET_IFNAME=^lo", "env.A=[x,010]", "env.B=null",
        "tags.sha=12e4567", "tags.note=a=b ${c}", "measure.warmup=200µs", "output_dir=~/résultats, 1",
    )  # fmt: skip
    assert made.env == {"NCCL_IB_HCA": "mlx5_0,mlx5_1", "NCCL_SOCKET_IFNAME": "^lo", "A": ("x", "010"), "B": None}
    assert made.tags == {"sha": "12e4567", "note": "a=b ${c}"}
    assert made.measure.warmup == pytest.approx(2e-4)
    assert made.output_dir == str(Path.home() / "résultats, 1")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["bench=al_reduce"], "Did you mean 'all_reduce'"),
        (["suite=smok"], "Did you mean 'smoke'"),
        (["wrold_size=2"], "Did you mean 'world_size'"),
        (["samples=3"], "Did you mean 'measure.samples'"),
        (["bench=barrier", "size=1KiB"], "no selected benchmark has an axis 'size'"),
        (["bench=all_reduce", "size=1MiB..1KiB"], "empty"),
        (["bench=all_reduce", "size=1,024"], "one number or a list"),
        (["bench=all_reduce", "dtype=flaot32"], "Did you mean 'float32'"),
        (["bench=all_reduce", "world_size=0"], "at least 1"),
        (["bench=all_reduce", "world_size=range(2,4)"], "needs -m"),
        (["bench=transpose", "variant=tile"], "Did you mean 'tiled'"),
        (["timeout.op=-1s"], "negative"),
        (["timeout.op=500us"], "under 1ms"),
        (["timeout.case=soon"], "not a duration"),
        (["rounds=true"], "not a number"),
        (["device=gpu"], "not a device"),
        (["measure.cache=cold", "measure.batch=4"], "batch must be 1"),
        (["bench.matmull.x=n"], "Did you mean 'matmul'"),
        (["rounds=0", "seed=x"], "2 problems"),
    ],
)
def test_bad_overrides(words, cause):
    with pytest.raises(ConfigError, match=cause):
        config(*words)


@pytest.mark.parametrize(
    ("words", "swept"),
    [
        (["bench=glob(all_*)"], [{"bench": name} for name in ("all_gather", "all_reduce", "all_to_all")]),
        (["bench=barrier", "world_size=range(2,6,2)"], [{"world_size": 2}, {"world_size": 4}]),
        (["bench=barrier", "world_size=[2,3],[4]"], [{"world_size": "[2,3]"}, {"world_size": "[4]"}]),
        (["bench=barrier", "env.A=x,'y,z'"], [{"A": "x"}, {"A": "y,z"}]),
        (["bench=barrier", "seed=sort(3,1)"], [{"seed": 1}, {"seed": 3}]),
        (["bench=barrier", "measure.warmup=200µs,1ms"], [{"measure.warmup": "200µs"}, {"measure.warmup": "1ms"}]),
    ],
)
def test_sweeps(words, swept):
    assert [job.swept for job in jobs(*words, multirun=True)] == swept


def test_what_a_sweep_varies_is_an_axis_of_its_cases():
    assert names("bench=barrier", "measure.cache=warm,cold", multirun=True) == [
        "barrier[world_size=2,measure.cache=warm]",
        "barrier[world_size=2,measure.cache=cold]",
    ]


def test_an_axis_need_only_be_in_one_job_and_repeats_no_other():
    cases = names("bench=barrier,reduce", "size=1KiB,2KiB", multirun=True)
    assert [name.partition("[")[0] for name in cases] == ["barrier", "reduce", "reduce"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["bench=glob(zz*)"], "empty"),
        (["seed=range(3,1)"], "empty"),
        (["seed=1,2", "seed=3"], "cancel"),
        (["seed=range(0,1000000000)"], "at most"),
        (["seed=range(1KiB,4KiB)"], "mismatch type argument"),
        (["seed=interval(0,1)"], "optimising"),
        (["bench=barrier", "timeout.op=1s,never"], "not a duration"),
    ],
)
def test_bad_sweeps(words, cause):
    with pytest.raises(ConfigError, match=cause):
        jobs(*words, multirun=True)


def test_a_sweep_in_a_file_yields_to_the_command_line_and_outlasts_an_edit(kernrig):
    text = "defaults: [{bench: barrier}]\nhydra: {sweeper: {params: {seed: '1,2', rounds: 'range(1,3)'}}}"
    path = kernrig.write("sweep.yaml", text)
    source = Jobs(Request(path, ["rounds=5"], multirun=True))
    path.write_text("broken: [")
    assert [(job.config.seed, job.config.rounds) for job in source.expand()] == [(1, 5), (2, 5)]


@pytest.fixture
def experiments(kernrig):
    """Writes a file in the group `experiment` for each `hydra` node, and gives the jobs of a command."""

    def expand(nodes, *words, top="", multirun=True):
        for name, node in nodes.items():
            kernrig.write(f"experiment/{name}.yaml", f"# @package _global_\nhydra: {json.dumps(node)}")
        file = kernrig.write("b.yaml", f"bench: {{b: {{kind: python, call: time.time, axes: {{n: 1, m: 1}}}}}}\n{top}")
        return jobs(file, *words, multirun=multirun)

    return expand


def sweeping(**params):
    return {"mode": "MULTIRUN", "sweeper": {"params": params}}


SMALL_AND_LARGE = {"small": sweeping(n="2,4"), "large": sweeping(n="16,32")}


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["+experiment=small,large"], {}),
        (["+experiment=small,large"], {"multirun": False}),
        ([], {"top": "hydra: {sweeper: {params: {+experiment: 'small,large'}}}"}),
    ],
)
def test_each_job_has_the_sweep_of_the_files_that_it_was_composed_from(experiments, words, options):
    made = experiments(SMALL_AND_LARGE, *words, **options)
    ran = [(job.swept["experiment"], job.swept["n"], job.config.bench["b"].axes["n"]) for job in made]
    assert ran == [("small", 2, 2), ("small", 4, 4), ("large", 16, 16), ("large", 32, 32)]


def test_swept_files_may_sweep_different_keys_or_none_and_yield_to_the_command_line(experiments):
    nodes = {"none": {}, "small": sweeping(n="2,4"), "other": sweeping(m="5,6")}

    made = experiments(nodes, "experiment=none,small,other", "m=9")
    assert [tuple(job.config.bench["b"].axes.values()) for job in made] == [(1, 9), (2, 9), (4, 9), (1, 9)]


@pytest.mark.parametrize(
    ("large", "cause"),
    [
        (sweeping(nn="16,32"), "no selected benchmark has an axis 'nn'"),
        ({"sweeper": {"max_batch_size": 1}}, "experiment=small and experiment=large differ in hydra.sweeper,"),
        ({"callbacks": {"note": {"_target_": "a.B"}}}, "differ in hydra.callbacks"),
    ],
)
def test_a_later_file_of_a_sweep_is_not_passed_over(experiments, large, cause):
    with pytest.raises(ConfigError, match=cause):
        experiments({**SMALL_AND_LARGE, "large": large}, "experiment=small,large")


def test_a_file_cannot_change_the_sweep_that_chooses_it(experiments):
    nodes = {"small": {}, "large": sweeping(experiment="small")}
    with pytest.raises(ConfigError, match="experiment=large changes the sweep experiment=small,large"):
        experiments(nodes, top="hydra: {sweeper: {params: {experiment: 'small,large'}}}")


def test_nor_the_sweep_of_another_group_that_was_chosen_before_it(experiments, kernrig):
    for name in "ab":
        kernrig.write(f"card/{name}.yaml", "peak: 1")
    with pytest.raises(ConfigError, match="experiment=large changes the sweep card=a,b"):
        experiments({"large": sweeping(card="a")}, top="hydra: {sweeper: {params: {card: 'a,b', experiment: large}}}")


def test_an_optimising_sweeper_cannot_search_files_that_have_different_sweeps(experiments):
    with pytest.raises(ConfigError, match=r"differ in hydra\.sweeper\.params"):
        experiments(SMALL_AND_LARGE, "experiment=small,large", "hydra.sweeper._target_=other.Sweeper")


def test_profile_mode_beats_every_request_for_cupti():
    (job,) = jobs("bench=transpose", "profile=true", "counters=true", "bench.transpose.trace=5", "measure.timer=cupti")
    for layer in (job.config, *job.config.bench["transpose"].variants.values()):
        assert (layer.counters, layer.trace, layer.measure.timer) == ((), 0, "auto")
    assert job.notices[0].endswith("counters, trace, the cupti timer")


@pytest.mark.parametrize("suite", ["kernels", "collectives"])
def test_a_stored_config_reads_back_the_same(suite):
    made = config(f"suite={suite}", "env.A=[1,2]", "measure.warmup=3", "trace=true")
    assert load_config(dump_config(made), {}).model_dump() == made.model_dump()


JUNK = st.recursive(
    st.sampled_from(
        [None, True, 0, -1, 2, 1.5, "", "n", "x", "1..4", "all", "python", "cuda", "barrier", "a b", "x.py:f"]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["n", "x", "op", "shape", "grid", "kind", "that"]), inner, max_size=2)
    ),
    max_leaves=4,
)
BASES = [
    {"kind": "python", "call": "torch.sum", "axes": {"n": 4}, "tensors": {"x": {"shape": ["n"]}}},
    {"kind": "collective", "op": "reduce", "size": 64},
    {"kind": "cuda", "code": "", "entry": "k", "launch": {"grid": 1, "block": 1}},
]


@settings(max_examples=600)
@given(
    st.sampled_from(BASES),
    st.sampled_from(sorted({key for spec in built_in_specs() for key in spec.model_fields})),
    JUNK,
)
def test_any_value_of_any_key_gives_a_plan_or_our_error(base, key, value):
    data = {"env": {}, "bench": {"b": {**copy.deepcopy(base), key: value}}}
    with contextlib.suppress(ConfigError):
        cases = plan_job(Job(resolve(Origins(config=Node(data))).config), lambda _: [machine()], lambda _: None, {})
        assert all(case.bench == "b" for case in cases)
