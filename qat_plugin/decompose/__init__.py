"""Split layers that are several ops, so that quantizers fit between the ops, and join them again.

The layer that is split is the *whole*, and the layers that take its place are its *parts*. Each part has a *role*, such
as "query" or "gate". Its node names the whole and the role in `part`, which is saved with the model. Right after the
split, the last of its `parents` is the whole's call, whose `outputs` are the tensors that the whole gave.

`table.py` has a row for each kind of whole. `splitting.py` applies the rows, and `joining.py` undoes them. Joining goes
by the saved roles, never by names, so it works on a model that was loaded, cut or nested.
"""
