"""`kernrig import`: make a run from the output of another tool, or a config from a trace or a folder of problems."""

import os
import re
import sys
from pathlib import Path

from runner.cli.args import Parser, store_arguments
from runner.textfiles import expand_home

_USAGE = """\
LOG... [--op OP] [--world-size N] [KEY=VALUE...]
       kernrig import TRACE [-o FILE] [--world-size N]
       kernrig import FOLDER [NAME...] -o FILE"""
_DESCRIPTION = """\
Make a run from the text or JSON of nccl-tests, or the JSON of NVBench,
as a baseline for `compare` and as curves in MLflow. A report of Nsight
Compute gives a run with each kernel's metrics and findings. From a trace of
torch.profiler, make a config that measures the same collectives. From a
folder of SOL-ExecBench or FlashInfer Trace, make a config of its problems, or
of those named, with their solutions as variants."""
_EPILOG = """\
LOG is a file, or - for stdin. Launchers' prefixes and NCCL's debug lines may
stay in. KEY is output_dir, mlflow.enabled, mlflow.uri or mlflow.experiment,
or a label: tags.NAME or env.NAME.

examples:
  kernrig import all_reduce.log all_gather.log tags.cluster=east
  kernrig import old.log --op all_gather --world-size 16
  kernrig import transpose.ncu-rep
  kernrig import rank0.json.gz -o replay.yaml
  kernrig import flashinfer-trace 'rmsnorm_*' -o norms.yaml"""
_LABEL = re.compile(r"""\+*(tags|env)\.([\w.-]+)=(['"]?)(.*)\3""", re.DOTALL)


def _replay(trace: str, world_size: int | None, target: Path | None) -> int:
    """Show the collectives of a trace, and write the config that measures them to `target`."""
    from runner import api
    from runner.cli.terminal import notice
    from runner.report.console import print_calls
    from runner.report.formats import write_file

    replay = api.import_trace(trace, world_size=world_size)
    print_calls(replay.calls, sys.stdout)
    for text in replay.notices:
        notice(f"note: {text}")
    if target:
        write_file(target, replay.config)
    notice(f"Measure them with: kernrig {target}" if target else "For a config that measures them, add -o replay.yaml")
    return 0


def _problems(folder: str, names: list[str], target: Path) -> int:
    """Write the config of a folder's problems, and say what it has and lacks."""
    from runner import api
    from runner.cli.terminal import notice
    from runner.runs.finished import shown

    imported = api.import_problems(folder, target, names)
    for name, workloads, solutions in imported.benchmarks:
        print(f"{name}: {workloads} workload{'' if workloads == 1 else 's'}, {', '.join(solutions) or 'no solution'}")
    sys.stdout.flush()
    for text in imported.notices:
        notice(f"note: {text}")
    notice(f"Wrote {imported.config} and {imported.folder}/. Run it with: kernrig {shown(imported.config.absolute())}")
    return 0


def main(arguments: list[str]) -> int:
    parser = Parser("import", _USAGE, _DESCRIPTION, _EPILOG)
    parser.add_argument("--op", help="the collective, where the log does not name it")
    parser.add_argument("--world-size", metavar="N", type=int, help="the number of ranks, where it lists none")
    parser.add_argument(
        "-o", dest="target", metavar="FILE", type=Path, help="for a trace or a folder: the config to write"
    )
    options = parser.read(["/dev/stdin" if word == "-" else word for word in arguments])
    if options.words and os.path.isdir(expand_home(options.words[0])):
        if options.op or options.world_size is not None or not options.target:
            parser.error("a folder of problems takes -o FILE, for the config to write, and no other flag")
        return _problems(options.words[0], options.words[1:], options.target)
    store = store_arguments([word for word in options.words if not _LABEL.fullmatch(word)])
    labels: dict[str, dict[str, str]] = {"tags": {}, "env": {}}
    for label in filter(None, map(_LABEL.fullmatch, options.words)):
        labels[label[1]][label[2]] = label[4]
    if not store.words:
        parser.error("give a LOG")
    if options.world_size is not None and not 0 < options.world_size < 2**31:
        parser.error(f"--world-size {options.world_size} is not a number of ranks")

    from runner import api
    from runner.cli.terminal import Terminal
    from runner.importers.ncu.report import is_report
    from runner.importers.torch_trace import is_trace

    first = expand_home(store.words[0])
    if not is_report(first) and is_trace(first):
        if len(options.words) > 1 or options.op:
            parser.error("a trace is imported alone, and takes only -o and --world-size")
        if options.target and options.target.suffix not in (".yaml", ".yml"):
            parser.error(f"-o {options.target} is to be a config, so it must end in .yaml")
        return _replay(store.words[0], options.world_size, options.target)
    if options.target:
        parser.error(f"-o is for a trace of torch.profiler or a folder of problems, and {store.words[0]} is neither")
    finished = api.import_log(
        *store.words,
        tags=labels["tags"],
        env=labels["env"],
        op=options.op,
        world_size=options.world_size,
        output_dir=store.output_dir,
        mlflow=store.mlflow,
        command_line=["import", *arguments],
        listener=Terminal(),
    )
    return finished.exit_code
