"""Hydra's --cfg, --info and shell completion, and the JSON Schema. Secrets stay out of all that they print."""

import contextlib
import io
import itertools
import logging
import os
import shlex
from pathlib import Path
from typing import Any
from unittest import mock

from hydra._internal.hydra import Hydra
from hydra.errors import HydraException
from omegaconf import OmegaConf

from runner.config.compose import Composer
from runner.config.jobs import Jobs
from runner.config.schema import Config
from runner.config.source import PRIMARY
from runner.config.stored import as_yaml, dump_config
from runner.config.validation import dotted_root_keys
from runner.errors import ConfigError, suggest
from runner.redaction import redact, redact_argument, redact_text


def config_text(source: Jobs, part: str, package: str | None) -> str:
    """The resolved config; of a sweep, one YAML document for each job."""
    hydra: Any = OmegaConf.to_container(source.hydra.hydra)
    if params := hydra["sweeper"].get("params"):
        hydra["sweeper"]["params"] = {key: redact_argument(f"{key}={params[key]}").partition("=")[2] for key in params}
    documents = []
    for job in [source.trial(None)] if source.adaptive else source.expand():
        data: Any = {
            **({"hydra": hydra} if part != "job" else {}),
            **(dump_config(job.config) if part != "hydra" else {}),
        }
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
    config = config_text(source, "job", None)
    topics = {"all": ("plugins", "searchpath", "defaults-tree", "defaults"), "config": ("searchpath", "defaults")}
    words = source.composer.hydra_words(source.choices_of_files)
    source.composer.source.defaults = source.composer.compose(source.choices_of_files).defaults
    text, root = io.StringIO(), logging.getLogger()
    for name in topics.get(topic, (topic,)):
        # Hydra prints through a handler that it adds to the root logger each time.
        with (
            contextlib.redirect_stdout(text),
            mock.patch.object(root, "handlers", []),
            mock.patch.object(root, "level", 0),
        ):
            Hydra("kernrig", source.composer.loader).show_info(name, PRIMARY, words)
    return redact_text(text.getvalue()) + (f"\nConfig\n******\n{config}" if topic in topics else "")


def _candidates(line: str, commands: list[str]) -> list[str]:
    try:
        words = shlex.split(line)[1:]
    except ValueError:
        return []
    word = "" if line.endswith(" ") or not words else words.pop()
    folders = [Path(folder) for flag, folder in itertools.pairwise(words) if flag in ("--config-dir", "-cd")]
    loader = Composer(None, tuple(filter(Path.is_dir, folders))).loader
    groups = ("bench", "suite", "profile", "hydra/launcher", "hydra/sweeper")
    group, equals, value = word.partition("=")
    if equals:
        head = f"{group}={value[: max(map(value.rfind, '[,')) + 1]}"
        options = [head + option for option in loader.get_group_options(group)] if group in groups else []
    else:
        files = [str(path) for path in Path(os.path.dirname(word)).glob("*.y*ml")]
        options = [*(() if words else commands), *(f"{key}=" for key in (*groups, *dotted_root_keys())), *files]
    return sorted({option for option in options if option.startswith(word)})


def complete(words: list[str], commands: list[str]) -> None:
    """Hydra's scripts install it. Queries are answered here, since Hydra's parser knows none of our commands."""
    if any(word.startswith("query=") for word in words):
        print(*_candidates(os.environ.get("COMP_LINE", ""), commands), sep="\n" if "query=fish" in words else " ")
        return
    try:
        Hydra("kernrig", Composer().loader).shell_completion(PRIMARY, words)
    except (ValueError, HydraException) as error:
        raise ConfigError(f"{error}. Try: kernrig -sc install=bash") from None


def json_schema() -> dict[str, Any]:
    """For a file with root keys, or with one bare benchmark."""
    schema = Config.model_json_schema()
    definitions = schema.pop("$defs")
    anything = {"defaults": {"type": "array"}, "hydra": {"type": "object"}}
    profile = {"anyOf": [schema["properties"]["profile"], {"type": ["string", "boolean"]}]}
    definitions["Config"] = {
        **schema,
        "properties": {**schema["properties"], **anything, "profile": profile},
        "patternProperties": {"^(x-|_|\\.)": {}},
    }
    for key in definitions["Benchmark"]["properties"].values():  # in a variant, null removes a key
        if "type" in key or "$ref" in key:
            key["anyOf"] = [{name: key.pop(name) for name in ("type", "$ref", "enum") if name in key}, {"type": "null"}]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "kernrig",
        "if": {"anyOf": [{"required": ["kind"]}, {"required": ["variants"]}]},
        "then": {"$ref": "#/$defs/Benchmark"},
        "else": {"$ref": "#/$defs/Config"},
        "$defs": definitions,
    }
