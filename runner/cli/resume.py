"""`kernrig resume`: finish a run that was cut short."""

from typing import TYPE_CHECKING

from runner.cli.args import Parser, store_arguments

if TYPE_CHECKING:
    from runner.runs.finished import Finished


def main(arguments: list[str]) -> "Finished":
    parser = Parser(
        "resume",
        "[RUN] [--failed] [env.SECRET=VALUE...]",
        "Measure, in the same folder, the cases of a run or sweep that have no result yet.\n"
        "RUN is a folder, an id, or `latest` (the default). Secrets in `env` were not\n"
        "stored: export them, or give them again.",
    )
    parser.add_argument("--failed", action="store_true", help="also retry failures, and what was given up after them")
    options = parser.read(arguments)
    from runner import api
    from runner.cli.terminal import Terminal
    from runner.config.overrides import read_value, split_word

    given = [read_value(split_word(word)) for word in options.words if word.startswith("env.")]
    words, output_dir, mlflow = store_arguments([word for word in options.words if not word.startswith("env.")])
    if len(words) > 1:
        parser.error("give one RUN")
    secrets = {override.key[1]: override.value for override in given}
    return api.resume(
        *words, failed=options.failed, secrets=secrets, output_dir=output_dir, mlflow=mlflow, listener=Terminal()
    )
