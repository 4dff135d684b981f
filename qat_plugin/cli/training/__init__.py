"""The parts of `qat-plugin train`."""
