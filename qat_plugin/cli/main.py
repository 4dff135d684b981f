"""Parse the command line and run one command."""

import argparse
import contextlib
import importlib.metadata
import sys
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from qat_plugin.cli.training.signals import Stopped
from qat_plugin.errors import QATError, QATWarning

COMMANDS = ("demo", "train", "summary", "report", "export", "build", "confirm")
_EXIT_CODES = "exit codes: 0 done, 1 an error or a failed check, 2 wrong arguments, 130 Ctrl-C, 143 SIGTERM"


def main(
    arguments: Sequence[str] | None = None,
    around: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> int:
    """The command runs inside the context `around(its name)`, which is entered only once its arguments are valid."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    # The other commands' arguments need Pillow, which a machine that only builds engines need not have.
    options = parser(["build"] if arguments[:1] == ["build"] else COMMANDS).parse_args(arguments)
    usual = warnings.formatwarning

    def plain(message: Any, category: type[Warning], *where: Any) -> str:
        return f"qat-plugin: warning: {message}\n" if category is QATWarning else usual(message, category, *where)

    warnings.formatwarning = plain  # type: ignore[assignment]
    try:
        if options.check_arguments:
            options.check_arguments(options)
        with around(options.command):
            importlib.import_module(f"qat_plugin.cli.{options.command}").run(options)
    except (QATError, OSError) as error:
        print(f"qat-plugin: {error}", file=sys.stderr)
        return 1
    except argparse.ArgumentError as error:
        options.parser.error(str(error))
    except KeyboardInterrupt as stop:
        return 128 + stop.signal if isinstance(stop, Stopped) else 130
    finally:
        warnings.formatwarning = usual
    return 0


def parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(
        "qat-plugin", description="Quantization-aware training for Keras.", epilog=_EXIT_CODES
    )
    whole.add_argument("--version", action="version", version=importlib.metadata.version("qat-plugin"))
    commands = whole.add_subparsers(title="commands", required=True, metavar="COMMAND", dest="command")
    for name in names:
        module = importlib.import_module(f"qat_plugin.cli.arguments.{name}")
        command = commands.add_parser(
            name,
            help=str(module.__doc__).partition("\n")[0],
            description=module.__doc__,
            epilog=f"examples:\n{textwrap.indent(module.EXAMPLES.strip(), '  ')}\n\n{_EXIT_CODES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(parser=command, check_arguments=getattr(module, "check", None))
    return whole
