"""What the commands share in reading their arguments: the parser, overrides, config flags and `-o`."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from runner.config.profile_mode import STARTED_TOOLS
from runner.config.request import Request
from runner.errors import ConfigError, did_you_mean, likely, suggest
from runner.textfiles import expand_home

if TYPE_CHECKING:
    from runner.config.schema import Mlflow
    from runner.report.formats import Compared
    from runner.results.folder import Run

REVISION = "git:"
Outputs = list[tuple[Path | None, str]]  # each file with its format; None is stdout

# The subcommands: the module of each, and its line in the help and in docs/reference.md. Only the one that is used is
# imported, which keeps `--help` and config errors quick.
COMMANDS = {
    "init": ("init", "draft the YAML for a kernel, a function or a module"),
    "capture": ("capture", "write benchmarks of the ops that a model's call makes"),
    "plan": ("plan", "validate and list the cases; measure nothing"),
    "list": ("list_", "list the built-in benchmarks and suites"),
    "resume": ("resume", "finish a run that was cut short"),
    "ab": ("ab", "run two sides interleaved, and say whether B is slower"),
    "compare": ("compare", "give verdicts from two stored runs"),
    "history": ("history", "follow each case over the stored runs, and name its changes"),
    "bisect": ("bisect", "find the first commit that is slower"),
    "report": ("report", "show or export stored runs"),
    "import": ("import_", "read other tools' results, traces or problems"),
    "ui": ("ui", "start MLflow's UI and print the link to the curves"),
    "sync": ("sync", "bring MLflow up to date from run folders"),
    "doctor": ("doctor", "say what this machine can do, and what is missing"),
}


class Parser(argparse.ArgumentParser):
    """The parser of one command. Flags may stand anywhere, and everything else is gathered in `words`."""

    def __init__(self, command: str, usage: str, description: str, epilog: str | None = None) -> None:
        self.flags: list[argparse.Action] = []
        super().__init__(
            prog=f"kernrig {command}".strip(),
            usage=f"%(prog)s {usage}",
            description=description,
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def add_argument(self, *flags: Any, **settings: Any) -> argparse.Action:
        self.flags.append(super().add_argument(*flags, **settings))
        return self.flags[-1]

    def error(self, message: str) -> NoReturn:
        sentence = message if message.endswith((".", "?")) else f"{message}."
        raise ConfigError(f"{sentence} See `{self.prog} --help`.")

    def read(self, arguments: list[str]) -> argparse.Namespace:
        options, words = self.parse_known_args(arguments)
        options.words = [word for word in words if word != "--"]
        for word in options.words:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                known = [name for action in self.flags for name in action.option_strings]
                hint = suggest(flag, known)
                if "=" in word and not likely(flag, known):
                    hint = f"An override has no dashes: {word.lstrip('-')}"
                self.error(f"unknown flag {flag}. {hint}".rstrip())
        return options


def is_override(word: str) -> bool:
    """Whether a word is NAME=VALUE or ~NAME, and no file has that name."""
    return bool(re.match(r"[+~]*[\w./@-]+=|~[\w.-]+$", word)) and not _exists(word)


def _exists(word: str) -> bool:
    try:
        return Path(word).exists()
    except (OSError, ValueError):
        return False


class StoreArguments(NamedTuple):
    """The arguments of a command that works on stored runs."""

    words: list[str]  # all that is no override
    output_dir: Path
    mlflow: "Mlflow"  # `model_fields_set` tells which keys were given


def store_arguments(words: list[str]) -> StoreArguments:
    """Read the words of a command that takes `output_dir=` and `mlflow.*=`, and no other override."""
    from runner.config.fields import parse_flag
    from runner.config.schema import Mlflow

    keys = ("output_dir", "mlflow.enabled", "mlflow.uri", "mlflow.experiment")
    given: dict[str, str] = {}
    for word in filter(is_override, words):
        key, _, value = word.lstrip("+").partition("=")
        if key not in keys:
            raise ConfigError(f"this command takes no override '{key}'. {suggest(key, keys)}")
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        given[key] = value[1:-1] if quoted else value
    output_dir = expand_home(given.pop("output_dir", "outputs"))
    mlflow: dict[str, object] = {}
    for key, value in given.items():
        if key == "mlflow.enabled":
            mlflow["enabled"] = parse_flag(value)
        else:
            mlflow[key.removeprefix("mlflow.")] = None if value == "null" else value
    return StoreArguments([word for word in words if not is_override(word)], output_dir, Mlflow.model_validate(mlflow))


def add_config_flags(parser: Parser, sweeps: bool = True) -> None:
    """Add the flags that say where a config comes from. Without `sweeps` there is no --multirun."""
    parser.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with your own bench/, suite/ and other config groups",
    )
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="a FILE under --config-dir, by its name")
    if sweeps:
        parser.add_argument("--multirun", "-m", action="store_true", help="sweep: a job for each value of NAME=a,b")
    parser.add_argument("--profile", action="store_true", help="for Nsight: CUPTI off, and exact calls in NVTX ranges")
    parser.add_argument("--explain", action="store_true", help="after the timing, find where each case's time goes")


def _find_file(word: str) -> Path:
    """Resolve the config file that a word names, or say what may have been meant."""
    path = expand_home(word)
    try:
        if path.is_file():
            return path.resolve()
    except (OSError, ValueError):
        raise ConfigError(f"{word[:60]!r} is not a file") from None
    from runner.config.folders import BUILT_IN

    if word.startswith(REVISION):
        raise ConfigError(f"{word} cannot stand here. A revision is for a run, or for a side of `ab`")
    if path.is_dir():
        raise ConfigError(f"{word} is a folder. Name a YAML file, or use --config-dir")
    if path.suffix:
        beside = [str(path.with_name(file.name)) for file in path.parent.glob("*.y*ml")]
        raise ConfigError(f"there is no file {word}. {suggest(word, beside)}")
    built_in = {file.stem: f"{file.parent.name}={file.stem}" for file in BUILT_IN.glob("[bs]*/*.yaml")}
    meant = built_in | {file.stem: file.name for file in Path.cwd().glob("*.y*ml")}
    hint = did_you_mean([meant[word]]) if word in meant else suggest(word, COMMANDS)
    raise ConfigError(f"'{word}' is no command, file or NAME=VALUE. {hint}")


def _find_named_config(name: str, folders: Sequence[Path]) -> Path:
    """Resolve --config-name: in the last --config-dir that has it, or else in the working folder."""
    for folder in (*reversed(folders), Path.cwd()):
        for suffix in (".yaml", ".yml", ""):
            if (path := folder / f"{name}{suffix}").is_file():
                return path.resolve()
    return _find_file(f"{name}.yaml")


def read_request(words: list[str], options: argparse.Namespace, command_line: Sequence[str] = ()) -> Request:
    """Make the request that a file, overrides and the flags of `add_config_flags` describe."""
    files = [_find_file(word) for word in words if not is_override(word)]
    folders = tuple(expand_home(folder).resolve() for folder in options.config_dir)
    if name := options.config_name:
        files.append(_find_named_config(name, folders))
    if len(files) > 1:
        raise ConfigError(f"give one FILE, not {len(files)}. To combine files, list them under `defaults:` in one")
    overrides = [word for word in words if is_override(word)]
    if options.explain:
        if getattr(options, "no_explain", False):
            raise ConfigError("--explain and --no-explain contradict each other. Give one of them")
        overrides.append("measure.explain=true")
    with_tool = {f"{key}={tool}" for key in ("profile", "profile.mode") for tool in STARTED_TOOLS}
    if options.profile and not with_tool & {*overrides}:
        overrides.append("profile.mode=external")  # last, so that nothing takes it back
    return Request(files[0] if files else None, overrides, getattr(options, "multirun", False), folders, command_line)


def add_output_flag(parser: Parser, help_text: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", action="append", default=[], help=f"{help_text}; repeatable")


def read_outputs(names: list[str], json_is: str, given_format: str | None = None) -> Outputs:
    """Read the files of `-o`, and refuse any that could not be written before time goes into measuring.

    `json_is` is the format that a file ending in .json gets.
    """
    from runner.report.formats import FORMATS, format_of

    if given_format and given_format not in FORMATS:
        raise ConfigError(f"'{given_format}' is not a format. {suggest(given_format, FORMATS)}")
    outputs: Outputs = []
    for name in names:
        path = None if name == "-" else expand_home(name)
        if path and path.is_dir():
            raise ConfigError(f"cannot write {path}: it is a folder")
        outputs.append((path, given_format or (format_of(path, json_is) if path else "table")))
    return outputs


def write_outputs(outputs: Outputs, runs: "list[Run]", compared: "Compared | None" = None) -> None:
    from runner.report.formats import render, write_file

    for path, name in outputs:
        text = render(runs, name, compared, path)
        if path:
            write_file(path, text)
            print(f"Wrote {path}", file=sys.stderr)
        else:
            sys.stdout.write(text)
