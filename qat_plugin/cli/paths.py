"""Keep a command from writing over what it reads."""

from pathlib import Path

from qat_plugin.errors import QATError


def require_no_input(output: Path, *inputs: Path | None) -> None:
    output = output.expanduser()
    read = (path.expanduser().resolve() for path in inputs if path)
    if output.exists() and output.resolve() in read:
        raise QATError(f"The result would replace its own input, {output}. Choose another place for it.")
