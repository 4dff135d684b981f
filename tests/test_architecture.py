"""The rules of docs/contributing/architecture.md, held by reading the source. Imports inside functions count too."""

import ast
import functools
import re
from pathlib import Path

import keras
import pytest

PACKAGE = Path(__file__).parents[1] / "qat_plugin"
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
# From the bottom up. A module may import from its own row and from those before it.
ROWS = [
    "errors platforms process_settings tables distribute",
    "numerics preprocessing",
    "ir",
    "tracing versioning",
    "decompose",
    "planning",
    "lowering",
    "layers",
    "in_place",
    "checkpoints",
    "models",
    "guard",
    "calibration",
    "training",
    "quantizing",
    "files",
    "exporting",
    "quantization",
    "analysis",
    "data",
    "cli callbacks __init__",
]
RANKS = {name: rank for rank, row in enumerate(ROWS) for name in row.split()}
WRITERS = "decoding", "devices", "genai", "litert", "onnx", "stablehlo", "tensorrt", "tftrt"
# Private names of named tuples, of our tables, of TensorFlow, of tf2onnx and of LiteRT.
OF_OTHERS = {"_make", "_replace", "_table", "_clone", "_id", "_is_stateful", "_get_optimizers", "_get_ops_details"}
OF_OTHERS |= {"_handle_node_having_branches", "_handle_nhwc_tranpose", "_remove_useless_tranpose"}
OF_OTHERS |= {"_omit_frequent_tracing_warning"}
FIELDS_OF_KERAS = {name for name in vars(keras.Model()) if name.startswith("_")}
OF_FRAMES = {"_getframe", "_current_frames", "currentframe", "getouterframes", "getinnerframes", "findCaller"}
OF_FRAMES |= {"inspect.stack", "inspect.trace", "walk_stack", "extract_stack", "format_stack", "walk_tb", "extract_tb"}
OF_FRAMES |= {"tb_frame", "gi_frame", "f_back", "f_code", "f_globals", "f_locals"}


@functools.cache
def nodes_of(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))))


def imports_in(nodes):
    """Full names. Of `from a import b`, both `a` and `a.b`."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{ast.unparse(node)} is a relative import"
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_by(module):
    return imports_in(nodes_of(module))


def ours_imported_by(module):
    """By their names inside the package."""
    names = ("__init__" if name == "qat_plugin" else name.removeprefix("qat_plugin.") for name in imported_by(module))
    return {name for name in names if name in MODULES}


def rank(module):
    return RANKS[module.partition(".")[0]]


def test_no_package_imports_from_one_above_it():
    imports = {(name, other) for name in MODULES for other in ours_imported_by(name)}
    assert not {(name, other) for name, other in imports if rank(other) > rank(name)}


def test_writers_and_the_ir_reach_neither_keras_nor_our_layers():
    starts = ("ir.", "lowering.", "exporting.saved_model", *(f"exporting.{name}." for name in WRITERS))
    reached, pending = set(), {name for name in MODULES if name.startswith(starts)}
    while pending:
        reached |= pending
        pending = {other for name in pending for other in ours_imported_by(name)} - reached
    assert "exporting.job" in reached
    assert not {name for name in reached if name.startswith(("tracing.", "decompose.", "layers.", "in_place."))}
    assert not {name for name in reached if any(other.partition(".")[0] == "keras" for other in imported_by(name))}


def private_uses(nodes):
    """The private names that the code takes from elsewhere, and the private modules of Keras that it imports."""
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes} | set(names_in_strings(nodes))
    used |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    found = {name for name in used - own - OF_OTHERS if re.match("_[a-z]", name)}
    # A subclass may not set Keras's fields on itself either, nor name them in a table.
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    subclasses = [node for node in nodes if isinstance(node, ast.ClassDef) and node.bases]
    of_subclasses = {node.attr for cls in subclasses for node in ast.walk(cls) if isinstance(node, ast.Attribute)}
    found |= (of_subclasses | texts) & FIELDS_OF_KERAS
    return found | {name for name in (*imports_in(nodes), *texts) if re.match(r"(tf_)?keras\.src", name)}


def names_in_strings(nodes):
    """Those that `getattr` and its relatives are given."""
    for node in nodes:
        is_by_name = isinstance(node, ast.Call) and re.fullmatch("(get|has|set|del)attr", ast.unparse(node.func))
        if is_by_name and isinstance(node.args[1], ast.Constant):
            yield node.args[1].value


def mock_imports(nodes):
    return {name for name in imports_in(nodes) if name.partition(".")[0] in ("unittest", "mock")}


def frame_reads(nodes):
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)} | set(names_in_strings(nodes))
    used |= {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    for name in imports_in(nodes):
        used |= {name, name.rpartition(".")[2]}
    return used & OF_FRAMES


def patches(nodes):
    """Assignments to an attribute of something imported, of an object's class, or of a module in `sys.modules`."""
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}
    changed = [node for node in nodes if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)]
    owners = [node.value for node in changed]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    owners += [node.args[0] for node in calls if ast.unparse(node.func) in ("setattr", "delattr")]
    if any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.modules" for node in nodes):
        imported.add("module")
    shared = re.compile(rf"({'|'.join([*imported, 'cls'])})(\.\w+)*|type\(.*\)|.*\.__class__|sys\.modules.*")
    # Replacing `warnings.formatwarning` is Python's way for a program, here the command line, to word its warnings.
    return {text for text in map(ast.unparse, owners) if shared.fullmatch(text)} - {"warnings"}


@pytest.mark.parametrize("breaches", [mock_imports, frame_reads, patches])
def test_no_module_imports_mock_reads_stack_frames_or_patches_a_class(breaches):
    assert not {(module, found) for module in MODULES for found in breaches(nodes_of(module))}


def test_one_module_knows_what_keras_keeps_private():
    others = MODULES.keys() - {"tracing.keras_private"}
    assert not {(module, found) for module in others for found in private_uses(nodes_of(module))}


@pytest.mark.parametrize(
    ("breaches", "source"),
    [
        (mock_imports, "from unittest import mock"),
        (mock_imports, "import unittest.mock as fake"),
        (frame_reads, "sys._getframe()"),
        (frame_reads, "inspect.stack()"),
        (frame_reads, "from inspect import currentframe"),
        (frame_reads, "error.__traceback__.tb_frame"),
        (patches, "from keras import Variable; Variable.path = 1"),
        (patches, "import keras; setattr(keras.Layer, name, 1)"),
        (patches, "type(layer).call = 1"),
        (patches, "for module in sys.modules.values(): module.probe = 1"),
        (private_uses, "layer._tracker"),
        (private_uses, "class Ours(Layer):\n def freeze(self): self._trainable = False"),
        (private_uses, "getattr(tensor, '_keras_mask')"),
        (private_uses, "vars(op).update(_inbound_nodes=[])"),
        (private_uses, "KEPT = {'_auto_config'}"),
        (private_uses, "from keras.src import tree"),
        (private_uses, "import_module('keras.src.tree')"),
    ],
)
def test_a_breach_is_noticed(breaches, source):
    assert breaches(list(ast.walk(ast.parse(source))))


def test_only_a_qtype_tells_what_its_width_means():
    compared = re.compile(r"bits *(<|>|<=|>=|==|!=) *(\d|BYTE_BITS)|\d *(<|>|<=|>=|==|!=) *[\w.]*bits\b")
    assert [name for name, path in MODULES.items() if compared.search(path.read_text(encoding="utf-8"))] == [
        "numerics.qtype"
    ]
