"""The passes between a frozen program and a writer. Each writer lists those that it needs; none has its own copy."""
