"""Hydra's --cfg, --info and shell completion. Secrets stay out of all that they print."""

import contextlib
import io
import itertools
import logging
import os
import shlex
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from omegaconf import OmegaConf

from runner.config.compose import Composer
from runner.config.folders import PRIMARY
from runner.config.hints import dotted_keys
from runner.config.hydra_internals import Hydra
from runner.config.schema import Config
from runner.config.stored import as_yaml, dump_config
from runner.config.sweep import Jobs
from runner.errors import ConfigError, suggest
from runner.redaction import redact, redact_argument, redact_text


def config_text(source: Jobs, part: str, package: str | None) -> str:
    """What --cfg prints: the resolved config, as one YAML document for each job."""
    hydra: Any = OmegaConf.to_container(source.hydra.hydra)
    if params := hydra["sweeper"].get("params"):
        hydra["sweeper"]["params"] = {key: redact_argument(f"{key}={params[key]}").partition("=")[2] for key in params}
    documents = []
    for job in [source.trial(None)] if source.adaptive else source.expand():
        data: Any = {} if part == "job" else {"hydra": hydra}
        if part != "hydra":
            data |= dump_config(job.config)
        data = redact(data)
        for key in package.split(".") if package and package != "_global_" else ():
            if not isinstance(data, dict) or key not in data:
                raise ConfigError(
                    f"the config has no {package}. {suggest(key, data if isinstance(data, dict) else ())}"
                )
            data = data[key]
        documents.append(as_yaml(data))
    return "---\n".join(dict.fromkeys(documents))


def hydra_info(source: Jobs, topic: str) -> str:
    """What --info prints about a topic."""
    config = config_text(source, "job", None)
    topics = {"all": ("plugins", "searchpath", "defaults-tree", "defaults"), "config": ("searchpath", "defaults")}
    composition = source.composer.compose(source.first_files)
    source.composer.source.defaults, words = composition.defaults, composition.words
    text, root = io.StringIO(), logging.getLogger()
    handlers, level = root.handlers, root.level
    try:
        for name in topics.get(topic, (topic,)):
            root.handlers = []  # Hydra prints through a handler that it adds to the root logger each time
            with contextlib.redirect_stdout(text):
                Hydra("kernrig", source.composer.loader).show_info(name, PRIMARY, words)
    finally:
        root.handlers = handlers
        root.setLevel(level)
    return redact_text(text.getvalue()) + (f"\nConfig\n******\n{config}" if topic in topics else "")


def _candidates(line: str, commands: list[str]) -> list[str]:
    """The completions of the last word of a command line."""
    try:
        words = shlex.split(line)[1:]
    except ValueError:
        return []
    word = "" if line.endswith(" ") or not words else words.pop()
    folders = [Path(folder) for flag, folder in itertools.pairwise(words) if flag in ("--config-dir", "-cd")]
    loader = Composer(None, tuple(filter(Path.is_dir, folders))).loader
    groups = ("bench", "suite", "profile", "hydra/launcher", "hydra/sweeper", *loader.list_groups(""))
    group, equals, value = word.partition("=")
    if equals:
        head = f"{group}={value[: max(map(value.rfind, '[,')) + 1]}"
        options = [head + option for option in loader.get_group_options(group)] if group in groups else []
    else:
        files = [str(path) for path in Path(os.path.dirname(word)).glob("*.y*ml")]
        options = [*(() if words else commands), *(f"{key}=" for key in (*groups, *dotted_keys(Config))), *files]
    return sorted({option for option in options if option.startswith(word)})


def complete(words: list[str], commands: list[str]) -> None:
    """Install shell completion with Hydra's scripts, or answer a query.

    Queries are answered here, since Hydra's parser knows none of our commands.
    """
    if any(word.startswith("query=") for word in words):
        print(*_candidates(os.environ.get("COMP_LINE", ""), commands), sep="\n" if "query=fish" in words else " ")
        return
    try:
        Hydra("kernrig", Composer().loader).shell_completion(PRIMARY, words)
    except (ValueError, HydraException) as error:
        raise ConfigError(f"{error}. Try: kernrig -sc install=bash") from None
