"""The checks of `qat-plugin confirm`. Each returns what it found, or raises."""
