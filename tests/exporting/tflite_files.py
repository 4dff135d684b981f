"""Look into a `.tflite` file with the schema alone."""

from ai_edge_litert import schema_py_generated as schema

OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items()}


def opened(content):
    return schema.ModelT.InitFromPackedBuf(content)


def versions(content):
    """The highest of each op."""
    found = {}
    for code in opened(content).operatorCodes:
        name = OP_NAMES[code.builtinCode]
        found[name] = max(found.get(name, 0), code.version)
    return found


def types_at_the_ends(content):
    graph = opened(content).subgraphs[0]
    names = {code: name for name, code in vars(schema.TensorType).items()}
    return [names[graph.tensors[index].type] for index in (*graph.inputs, *graph.outputs)]
