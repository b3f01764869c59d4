"""`kernrig report`: show or export stored runs."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli.arguments import Parser, store_arguments
from runner.errors import ConfigError, suggest

if TYPE_CHECKING:
    from runner.results.folder import Run

_FORMATS = ("table", "md", "csv", "html", "nvbench")
_BY_SUFFIX = {".md": "md", ".csv": "csv", ".html": "html", ".htm": "html", ".json": "nvbench"}
_EPILOG = """\
RUN is a folder, a run's id, or `latest` (the default). A sweep stands for all
its jobs. Several runs are overlaid.

formats:
  table    what a run prints
  md       Markdown that fits a pull-request comment
  csv      a row for each result, with every metric
  html     one self-contained page with curves
  nvbench  JSON for NVBench's compare tools

examples:
  kernrig report
  kernrig report outputs/OLD outputs/NEW -o both.html
  kernrig report latest --format csv > results.csv"""


def _render(runs: "list[Run]", name: str) -> str:
    from runner.report import console, html, markdown, nvbench, spreadsheet

    if name == "table":
        text = io.StringIO()
        console.print_tables(runs, text)
        return text.getvalue()
    return {
        "md": markdown.render_markdown,
        "csv": spreadsheet.render_csv,
        "html": html.render_html,
        "nvbench": nvbench.render_nvbench,
    }[name](runs)


def _write(path: Path, text: str) -> None:
    from runner.results.folder import RESULTS_FILE, RUN_FILE, SWEEP_FILE

    try:
        real = path.resolve()
        in_run = (real.parent / RUN_FILE).exists() or (real.parent / SWEEP_FILE).exists()
        if in_run and real.name in (RESULTS_FILE, RUN_FILE, SWEEP_FILE):
            raise ConfigError(f"{path} is part of a run's record. Choose another name for -o")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def main(arguments: list[str]) -> int:
    parser = Parser(
        "report", "[RUN...] [--format F] [-o FILE] [output_dir=DIR]", "Show or export stored runs.", _EPILOG
    )
    parser.add_argument("--format", metavar="F", type=str.lower, help="by default told from FILE's name, or else table")
    parser.add_argument("-o", "--output", metavar="FILE", help="write there instead of to stdout")
    options = parser.read(arguments)
    output = Path(options.output).expanduser() if options.output not in (None, "-") else None
    name = options.format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "table")
    if name not in _FORMATS:
        raise ConfigError(f"'{name}' is not a format. {suggest(name, _FORMATS)}")

    from runner.results.folder import LATEST, find_folder, open_runs

    store = store_arguments(options.words)
    folders = dict.fromkeys(find_folder(word, store.output_dir) for word in store.words or [LATEST])
    runs = list({run.path: run for folder in folders for run in open_runs(folder)}.values())
    text = _render(runs, name)
    if output:
        _write(output, text)
        print(f"Wrote {output}", file=sys.stderr)
    else:
        sys.stdout.write(text)
    for run in runs:
        if run.info.status in ("pending", "running", "interrupted"):
            print(f"kernrig: {run.id} has not finished, so cases may be missing", file=sys.stderr)
        elif not run.results:
            print(f"kernrig: {run.id} holds no results", file=sys.stderr)
    return 0
