"""The `qat-plugin` command."""
