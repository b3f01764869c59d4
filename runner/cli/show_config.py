"""The flags that show a config instead of running it."""

import argparse
import json

from runner.cli.args import COMMANDS, read_request
from runner.config import inspection
from runner.config.schema import json_schema
from runner.config.sweep import Jobs


def show(options: argparse.Namespace) -> None:
    if options.schema:
        print(json.dumps(json_schema(), indent=1))
    elif options.shell_completion:
        inspection.complete(options.words, list(COMMANDS))
    elif options.info:
        print(inspection.hydra_info(Jobs(read_request(options.words, options)), options.info), end="")
    else:
        print(inspection.config_text(Jobs(read_request(options.words, options)), options.cfg, options.package), end="")
