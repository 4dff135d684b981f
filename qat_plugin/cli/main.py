"""Parse the command line and run one command."""

import argparse
import importlib.metadata
import sys
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from qat_plugin.errors import QATError, QATWarning

_COMMANDS = ("demo", "train", "summary", "report", "export", "build", "confirm")
_EXIT_CODES = "exit codes: 0 done, 1 an error or a failed check, 2 wrong arguments, 130 Ctrl-C"


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    # The others import TensorFlow, which a machine that only builds engines need not have.
    options = _parser(["build"] if arguments[:1] == ["build"] else _COMMANDS).parse_args(arguments)
    usual = warnings.formatwarning

    def plain(message: Any, category: type[Warning], *where: Any) -> str:
        return f"qat-plugin: warning: {message}\n" if category is QATWarning else usual(message, category, *where)

    warnings.formatwarning = plain  # type: ignore[assignment]
    try:
        options.run(options)
    except (QATError, OSError) as error:
        print(f"qat-plugin: {error}", file=sys.stderr)
        return 1
    except argparse.ArgumentError as error:
        options.parser.error(str(error))
    except KeyboardInterrupt:
        return 130
    finally:
        warnings.formatwarning = usual
    return 0


def _parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "qat-plugin", description="Quantization-aware training for Keras.", epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("qat-plugin"))
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in names:
        module = importlib.import_module(f"qat_plugin.cli.{name}")
        command = commands.add_parser(
            name,
            help=str(module.__doc__).partition("\n")[0],
            description=module.__doc__,
            epilog=f"examples:\n{textwrap.indent(module.EXAMPLES.strip(), '  ')}\n\n{_EXIT_CODES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    return parser
