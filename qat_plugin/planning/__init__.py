"""Decide what is quantized, and in which number format, before any layer is touched.

`placement` is the one planner. It reads a program of ops, the user's scheme and rules for each of them, and a target's
table, and gives a `Plan`. `refusals` reads the same table to tell what no file of that target can hold.
"""
