"""The arguments that describe a run, which `plan` and `ab` take too."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from runner.cli.arguments import Parser, is_override
from runner.cli.commands import COMMANDS
from runner.config.request import Request
from runner.errors import ConfigError, did_you_mean, suggest


def add_config_flags(parser: Parser, runs: bool = True) -> None:
    parser.add_argument(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with your own bench/, suite/ and other config groups",
    )
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="a FILE under --config-dir, by its name")
    if runs:
        parser.add_argument("--multirun", "-m", action="store_true", help="sweep: a job for each value of NAME=a,b")
    parser.add_argument("--profile", action="store_true", help="for Nsight: CUPTI off, and exact calls in NVTX ranges")


def _find_file(word: str) -> Path:
    path = Path(word).expanduser()
    try:
        if path.is_file():
            return path.resolve()
    except (OSError, ValueError):
        raise ConfigError(f"{word[:60]!r} is not a file") from None
    from runner.config.source import BUILT_IN

    if path.is_dir():
        raise ConfigError(f"{word} is a folder. Name a YAML file, or use --config-dir")
    if path.suffix:
        beside = [str(path.with_name(file.name)) for file in path.parent.glob("*.y*ml")]
        raise ConfigError(f"there is no file {word}. {suggest(word, beside)}")
    built_in = {file.stem: f"{file.parent.name}={file.stem}" for file in BUILT_IN.glob("[bs]*/*.yaml")}
    meant = built_in | {file.stem: file.name for file in Path.cwd().glob("*.y*ml")}
    hint = did_you_mean([meant[word]]) if word in meant else suggest(word, COMMANDS)
    raise ConfigError(f"'{word}' is no command, file or NAME=VALUE. {hint}")


def read_request(words: list[str], options: argparse.Namespace, command_line: Sequence[str] = ()) -> Request:
    files = [_find_file(word) for word in words if not is_override(word)]
    folders = tuple(Path(folder).expanduser().resolve() for folder in options.config_dir)
    if name := options.config_name:
        paths = (
            folder / f"{name}{suffix}" for folder in (*folders[::-1], Path.cwd()) for suffix in (".yaml", ".yml", "")
        )
        files.append(_find_file(str(next((path for path in paths if path.is_file()), f"{name}.yaml"))))
    if len(files) > 1:
        raise ConfigError(f"give one FILE, not {len(files)}. To combine files, list them under `defaults:` in one")
    overrides = [word for word in words if is_override(word)]
    if options.profile and not {"profile=nsys", "profile=ncu", "profile.mode=nsys", "profile.mode=ncu"} & {*overrides}:
        overrides.append("profile.mode=external")  # last, so that nothing takes it back
    return Request(files[0] if files else None, overrides, getattr(options, "multirun", False), folders, command_line)
