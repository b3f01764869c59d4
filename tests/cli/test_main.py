"""Arguments, messages, and the flags that only show something."""

import json
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from runner.cli.main import COMMANDS, main
from tests.support.shipped import ROOT

WATCH = """
import sys
started = []
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.fork") and started.append(event))
from runner.cli.main import main
print(main(sys.argv[1:]), started, sorted({"torch", "mlflow", "numpy", "scipy"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["bench=al_reduce"], "Did you mean 'all_reduce'"),
        (["wrold_size=2"], "Did you mean 'world_size'"),
        (["typo.yaml"], "typo.yaml:3: bench.typo.axis: unknown key 'axis'. Did you mean 'axes'"),
        (["bench=all_reduce", "size=1MiB..1KiB"], "is empty"),
        (["shape.yaml"], "not a whole number"),
    ],
)
def test_a_config_error_exits_2_and_starts_nothing(kernrig, words, cause):
    kernrig.write("typo.yaml", "kind: python\ncall: torch.sum\naxis: {n: 1}")
    kernrig.write("shape.yaml", "kind: python\ncall: torch.sum\ntensors: {x: {shape: [1.5]}}")
    done = subprocess.run([sys.executable, "-c", WATCH, *words], cwd=kernrig.folder, capture_output=True, text=True)
    assert (done.stdout.strip(), cause in done.stderr, "Traceback" in done.stderr) == ("2 [] []", True, False)
    assert not (kernrig.folder / "outputs").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["plna"], "Did you mean 'plan'"),
        (["matmul"], "Did you mean 'bench=matmul'"),
        (["sums"], "Did you mean 'sums.yaml'"),
        (["--window=16"], "An override has no dashes: window=16"),
        (["--profle"], "Did you mean '--profile'"),
        (["absent.yaml"], "no file absent.yaml"),
        (["-cd", "absent"], "not a folder"),
        (["hydra/launcher=slrum"], "submitit_slurm"),
        (["hydra/launcher=submitit_slurm"], "needs -m"),
        (["hydra.run.dir=here"], "output_dir="),
        (["-m", "output_dir=a,b"], "share one output_dir"),
        (["resume", "absent"], "holds no runs"),
        (["compare", "a"], "two runs"),
        (["ab", "a=1", "a=2", "--threshold", "3"], "Write 3%"),
    ],
)
def test_bad_arguments(words, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.yaml").touch()
    assert main(words) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: kernrig {command}")


def test_plan_takes_flags_anywhere_and_exits_0_whatever_is_skipped(measure, kernrig, capsys):
    measure("--json", "plan", "bench=all_gather", "-m", "size=4,8", "device=cpu")
    planned = json.loads(capsys.readouterr().out)
    assert [list(case) for case in planned] == [["case", "bench", "axes", "device", "skip"]] * 2
    assert planned[1]["axes"] == {"world_size": 2, "size": 8, "dtype": "float32"}
    assert not (kernrig.folder / "outputs").exists()


def test_list_has_a_line_for_each_and_the_users_own(kernrig, capsys):
    kernrig.write("mine/bench/own.yaml", "own: {kind: python, description: Of my own}")
    assert main(["list", "-cd", str(kernrig.folder / "mine")]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    shipped = [path for group in ("bench", "suite", "measure") for path in (ROOT / "conf" / group).glob("*.yaml")]
    assert len(lines) == len(shipped) + 1 and "tenth of a second" in lines["measure=quick"]
    assert lines["bench=own"].endswith("Of my own")


def test_cfg_shows_the_resolved_config(capsys):
    assert main(["bench=copy", "counters=true", "--cfg", "job", "--profile", "profile=none"]) == 0
    config = YAML(typ="safe").load(capsys.readouterr().out)
    assert (config["profile"]["mode"], config["counters"], config["bench"]["copy"]["counters"]) == ("external", [], [])
    assert main(["--cfg", "hydra", "-p", "hydra.launcher"]) == 0
    assert "BasicLauncher" in capsys.readouterr().out


def test_info_shows_what_hydra_composed(kernrig):
    shown = kernrig("--info", "bench=copy").stdout
    assert [text in shown for text in ("bench/copy", "Config search path", "torch.Tensor.copy_")] == [True] * 3


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("kernrig plan bench=all_r", "bench=all_reduce"),
        ("kernrig bench=[copy,sax", "bench=[copy,saxpy"),
        ("kernrig --profile timeout.o", "timeout.op="),
        ("kernrig comp", "compare"),
    ],
)
def test_shell_completion(line, offered, capsys, monkeypatch):
    monkeypatch.setenv("COMP_LINE", line)
    assert main(["-sc", "query=bash"]) == 0
    assert capsys.readouterr().out.split() == [offered]
    assert main(["-sc", "install=bash"]) == 0
    assert "-sc query=bash" in capsys.readouterr().out
