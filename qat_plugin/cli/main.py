"""Parse the command line and run one command."""

import argparse
import sys
from collections.abc import Sequence

from qat_plugin.cli import build, demo, export, summary
from qat_plugin.errors import QATError

_COMMANDS = (demo, summary, export, build)


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 on an error, 2 on wrong arguments and 130 on Ctrl-C."""
    parser = argparse.ArgumentParser(prog="qat-plugin", description="Quantization-aware training for Keras.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except QATError as error:
        print(f"qat-plugin: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
