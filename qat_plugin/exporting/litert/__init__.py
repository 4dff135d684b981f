"""The `litert` format, written op by op from the frozen graph so that no converter chooses a grid."""
