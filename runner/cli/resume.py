"""`kernrig resume`."""

import os
from typing import TYPE_CHECKING, Any

from runner.cli.arguments import Parser, store_arguments

if TYPE_CHECKING:
    from runner.pipeline.ending import Finished


def execute(arguments: list[str]) -> "Finished":
    parser = Parser(
        "resume",
        "[RUN] [--failed] [env.SECRET=VALUE...]",
        "Measure, in the same folder, the cases of a run or sweep that have no result yet.\n"
        "RUN is a folder, an id, or `latest` (the default). Secrets in `env` were not\n"
        "stored: export them, or give them again.",
    )
    parser.add_argument("--failed", action="store_true", help="also retry failures, and what was given up after them")
    options = parser.read(arguments)
    from runner.config.overrides import read_value, split_word
    from runner.pipeline.resuming import resume
    from runner.pipeline.survey import follow_if_launched
    from runner.results.folder import find_folder

    given = [read_value(split_word(word)) for word in options.words if word.startswith("env.")]
    words, output_dir, mlflow = store_arguments([word for word in options.words if not word.startswith("env.")])
    if len(words) > 1:
        parser.error("give one RUN")
    secrets: dict[str, Any] = {**os.environ, **{override.key[1]: override.value for override in given}}
    # Only the first host has the folder.
    return follow_if_launched(None) or resume(
        find_folder(words[0] if words else "latest", output_dir), options.failed, mlflow, secrets
    )


def main(arguments: list[str]) -> int:
    return execute(arguments).exit_code
