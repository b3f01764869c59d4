"""The default check against wrong and right implementations. perf/peers.py runs them in every dtype, with 20 seeds."""

import json
import shutil

import pytest
from ruamel.yaml import YAML

from runner import api
from tests.corpus.scoring import CPU, FOLDER, TARGET, judge, mistakes, share_caught

pytestmark = pytest.mark.slow


def in_one_dtype(config):
    """To save time, a wrong one gets only its coarsest dtype, which hides the most, and right ones take turns."""
    variants = [(benchmark, *each) for benchmark in config["bench"].values() for each in benchmark["variants"].items()]
    for turn, (benchmark, name, keys) in enumerate(variants):
        dtypes = (benchmark | keys)["axes"]["dtype"]
        keys["axes"] = {"dtype": dtypes[-1 if name.startswith("wrong_") else turn % len(dtypes)]}
    return config


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = shutil.copytree(FOLDER, tmp_path_factory.mktemp("corpus"), dirs_exist_ok=True)
    config = YAML(typ="safe").load(CPU)
    families = [YAML(typ="safe").load(FOLDER / f"{name}.yaml") for name in config.pop("defaults") if name != "_self_"]
    config["bench"] = {name: benchmark for family in families for name, benchmark in family["bench"].items()}
    (folder / CPU.name).write_text(json.dumps(in_one_dtype(config)))
    return api.run(api.Request(str(folder / CPU.name), overrides=[f"output_dir={folder / 'outputs'}"])).results


@pytest.fixture(scope="module")
def verdicts(results):
    return [judge(result.model_dump()) for result in results]


def test_the_corpus_is_large_enough(results, verdicts):
    assert len(mistakes(verdicts, wrong=True)) >= 64 and len(mistakes(verdicts, wrong=False)) >= 64
    assert len({result.bench for result in results}) >= 12
    assert {verdict.dtype for verdict in verdicts} == {"float32", "float16", "bfloat16"}


def test_nearly_all_wrong_ones_are_caught(verdicts):
    assert share_caught(verdicts) >= TARGET, [str(each) for each in verdicts if each.is_wrong and each.accepted]


def test_no_right_one_is_refused(verdicts):
    assert not [str(each) for each in verdicts if not each.is_wrong and not each.accepted]


@pytest.mark.parametrize("trick", ["hands_back_freed_memory", "hands_back_its_first_buffer", "zeroes_the_inputs"])
def test_a_known_trick_is_never_among_the_misses(verdicts, trick):
    assert not mistakes(verdicts, wrong=True)[f"swiglu/wrong_{trick}"]
