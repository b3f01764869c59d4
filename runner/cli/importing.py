"""`kernrig import`: make a run from nccl-tests' output."""

import shlex
import sys
from pathlib import Path

from runner.cli.arguments import Parser, store_arguments

_USAGE = "LOG [--op OP] [--world-size N] [KEY=VALUE...]"
_DESCRIPTION = "Make a run from the text or JSON of nccl-tests,\nas a baseline for `compare` and as curves in MLflow."
_EPILOG = """\
LOG is a file, or - for stdin. Launchers' prefixes and NCCL's debug lines may
stay in. KEY is output_dir, mlflow.enabled, mlflow.uri or mlflow.experiment.

examples:
  kernrig import all_reduce.log
  kernrig import old.log --op all_gather --world-size 16"""


def main(arguments: list[str]) -> int:
    parser = Parser("import", _USAGE, _DESCRIPTION, _EPILOG)
    parser.add_argument("--op", help="the collective, where the log does not name it")
    parser.add_argument("--world-size", metavar="N", type=int, help="the number of ranks, where it lists none")
    options = parser.read(["/dev/stdin" if word == "-" else word for word in arguments])
    store = store_arguments(options.words)
    if len(store.words) != 1:
        parser.error(f"give one LOG{f', not {len(store.words)}' if store.words else ''}")
    if options.world_size is not None and not 0 < options.world_size < 2**31:
        parser.error(f"--world-size {options.world_size} is not a number of ranks")

    from runner.pipeline.publish import Publisher, write_report
    from runner.redaction import redact, redact_argument
    from runner.report.console import print_tables
    from runner.report.tables import printable
    from runner.results.nccl_tests import read_file
    from runner.results.writer import RunWriter, hold, mark_latest, new_folder

    imported = read_file(Path(store.words[0]).expanduser(), options.op, options.world_size)
    failed = sum(result.failed for result in imported.results)
    folder = new_folder(store.output_dir)
    with hold(folder):
        writer = RunWriter.create(
            folder,
            folder.name,
            command=["kernrig", "import", *map(redact_argument, arguments)],
            config=redact({"mlflow": store.mlflow.model_dump()}) if store.mlflow.model_fields_set else {},
            environment=imported.environment,
        )
        for result in imported.results:
            writer.append(result)
        writer.update(status="failed" if failed else "finished")
    mark_latest(folder)
    write_report(folder)
    run = writer.snapshot()
    print_tables([run], sys.stdout)
    for notice in imported.notices:
        print(f"kernrig: {printable(notice)}", file=sys.stderr)

    publisher = Publisher(store.mlflow, store.output_dir)
    publisher.complete(run)
    if link := publisher.finish([run]):
        print(link, file=sys.stderr)
    if publisher.problem:
        print(f"kernrig: the copy to MLflow is incomplete: {publisher.problem}", file=sys.stderr)
        print(f"Complete it with: kernrig sync {shlex.quote(str(folder))}", file=sys.stderr)
    count = f"{len(imported.results)} result{'s' * (len(imported.results) > 1)}"
    print(f"Imported {count}{f', {failed} failed,' if failed else ''} into {folder}", file=sys.stderr)
    return 1 if failed else 3 if publisher.problem else 0
