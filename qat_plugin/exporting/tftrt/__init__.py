"""The TF-TRT route: lower a frozen model to the graph that TF-TRT converts correctly, then build its engine."""
