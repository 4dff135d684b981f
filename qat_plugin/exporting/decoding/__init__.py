"""Turn a language model's forward pass into a decoder, which a writer gives a cache of keys and values.

Nothing here knows a family of models. The parts of the program are run on made-up values, which tells their settings:
how heads are grouped, how positions turn them, and which keys a query sees. A part is replaced only if its replacement
gives the same results on random values.
"""
