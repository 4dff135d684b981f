"""Which of Keras's layers and ops reach LiteRT in integers: by this package, and by the TFLite converter.

Each case stands between two dense layers. It is covered if the file has no float tensor but its input and output, runs,
and gives the float model's outputs on the examples that it was calibrated with.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
import shipping
from ai_edge_litert import schema_py_generated as schema
from coverage_cases import CASES, IDS, layers_without_a_case

import qat_plugin as qat
from qat_plugin.tables import text_table

COVERED, EXAMPLES = "covered", 32
# So many of the outputs must lie within this share of their standard deviation.
SHARE, TOLERANCE = 0.95, 0.15


def model_of(name: str) -> tuple[keras.Model, np.ndarray]:
    """Whole numbers go straight into a case, and come straight out of one."""
    keras.utils.set_random_seed(0)
    case, rng = CASES[name], np.random.default_rng(0)
    if case.shape is IDS:
        x = rng.integers(0, 10, (EXAMPLES, 6), "int32")
    else:
        x = rng.uniform(-2, 2, (EXAMPLES, *case.shape)).astype("float32")
    source = keras.Input(x.shape[1:], dtype=x.dtype.name)
    y = case.apply(source if case.shape is IDS else keras.layers.Dense(x.shape[-1])(source))
    if case.shape is IDS and y.dtype != "float32":
        y = keras.ops.cast(y, "float32")
    return keras.Model(source, keras.layers.Dense(3)(y) if y.dtype == "float32" else y), x


def ours(model: keras.Model, calibration: np.ndarray) -> bytes:
    qmodel = qat.quantize(model, "w8a8", calibration_data=calibration, target="litert")
    with tempfile.TemporaryDirectory() as folder:
        return qat.export(qmodel, Path(folder, "file"), device="npu", batch_size=1).path.read_bytes()


# A contender's later ways are tried where the earlier ones do not cover a case.
CONTENDERS = {"ours": [ours], "converter": [shipping.convert, partial(shipping.convert, frozen=False)]}


def has_floats_inside(content: bytes) -> bool:
    graphs = schema.ModelT.InitFromPackedBuf(content).subgraphs
    ends = {*graphs[0].inputs, *graphs[0].outputs}
    return any(
        graph.tensors[index].type == schema.TensorType.FLOAT32
        for graph in graphs
        for op in graph.operators or ()
        for index in (*op.inputs, *op.outputs)
        if index >= 0 and not (graph is graphs[0] and index in ends)
    )


def verdict(name: str, write: Callable[[keras.Model, np.ndarray], bytes]) -> str:
    warnings.simplefilter("ignore")
    model, x = model_of(name)
    expected = np.asarray(model(x, training=False), float)
    try:
        content = write(model, x)
        if has_floats_inside(content):
            return "has float ops"
        found = shipping.run_litert(content, x)
    except Exception as error:  # The converter and the interpreter raise many types.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    share = np.mean(np.abs(found - expected) <= TOLERANCE * expected.std())
    return COVERED if share >= SHARE else f"only {share:.0%} of the outputs agree"


def table(verdicts: dict[str, dict[str, str]]) -> str:
    rows, own, theirs = [], *({name for name in CASES if verdicts[each].get(name) == COVERED} for each in CONTENDERS)
    for group in dict.fromkeys(case.group for case in CASES.values()):
        names = {name for name in verdicts["ours"] if CASES[name].group == group}
        counts = (str(len(part)) for part in (names, names & own, names & theirs))
        lists = (", ".join(sorted(names & part)) for part in (own - theirs, theirs - own, names - own - theirs))
        rows.append([group, *counts, *(each.replace("ops.", "") for each in lists)])
    return text_table(["", "Cases", "Ours", "Converter", "Only ours", "Only the converter", "Neither"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--keep", type=Path, help="a JSON file of verdicts; those that it has are not found again")
    options = parser.parse_args()
    keras.config.disable_interactive_logging()
    if missing := layers_without_a_case():
        print(f"No case for {', '.join(sorted(missing))}", file=sys.stderr)
    is_kept = options.keep and options.keep.exists()
    verdicts = json.loads(options.keep.read_text()) if is_kept else {each: {} for each in CONTENDERS}
    child = shipping.Child()
    for name in options.cases:
        for contender, found in verdicts.items():
            for write in () if name in found else CONTENDERS[contender]:
                if found.get(name) != COVERED:
                    found[name] = child.call(verdict, name, write)
                    print(f"{name}, {contender}: {found[name]}", file=sys.stderr)
        if options.keep:
            options.keep.write_text(json.dumps(verdicts, indent=1))
    print(table(verdicts))


if __name__ == "__main__":
    main()
