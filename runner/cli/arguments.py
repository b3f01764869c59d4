"""What the commands share in reading their arguments."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from runner.errors import ConfigError, likely, suggest

if TYPE_CHECKING:
    from runner.config.schema import Mlflow


class Parser(argparse.ArgumentParser):
    """Flags may stand anywhere. Everything else is gathered in `words`."""

    def __init__(self, command: str, usage: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            prog=f"kernrig {command}".strip(),
            usage=f"%(prog)s {usage}",
            description=description,
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: list[str]) -> argparse.Namespace:
        options, words = self.parse_known_args(arguments)
        options.words = [word for word in words if word != "--"]
        for word in options.words:
            if word.startswith("-"):
                flag = word.partition("=")[0]
                hint = suggest(flag, self._option_string_actions)
                if "=" in word and not likely(flag, self._option_string_actions):
                    hint = f"An override has no dashes: {word.lstrip('-')}"
                self.error(f"unknown flag {flag}. {hint}".removesuffix("."))
        return options


def is_override(word: str) -> bool:
    """NAME=VALUE, unless a file has that name."""
    return bool(re.match(r"[+~]*[\w./@-]+=|~[\w.]+$", word)) and not _exists(word)


def _exists(word: str) -> bool:
    try:
        return Path(word).exists()
    except (OSError, ValueError):
        return False


class StoreArguments(NamedTuple):
    words: list[str]  # all that is no override
    output_dir: Path
    mlflow: "Mlflow"  # `model_fields_set` tells which keys were given


def store_arguments(words: list[str]) -> StoreArguments:
    """For commands that work on stored runs, which take `output_dir=` and `mlflow.*=` and no other override."""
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
    output_dir = Path(given.pop("output_dir", "outputs")).expanduser()
    mlflow = {
        key.removeprefix("mlflow."): parse_flag(value)
        if key == "mlflow.enabled"
        else None
        if value == "null"
        else value
        for key, value in given.items()
    }
    return StoreArguments([word for word in words if not is_override(word)], output_dir, Mlflow.model_validate(mlflow))
