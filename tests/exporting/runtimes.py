"""Run an exported file as its user would: in the runtime itself, with none of our code."""

import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from packaging.version import Version

import qat_plugin as qat

# Before 1.25, only weights in blocks become a MatMulNBits. Python 3.10 gets 1.23.
FUSES_PER_CHANNEL = Version(onnxruntime.__version__) >= Version("1.25")


def export_for(target, qmodel, path, **options):
    return qat.export(qmodel, path, format="litert" if target == "litert" else "onnx", **options)


def run_every_way(target, path, x):
    """The outputs from the runtime's plain kernels, and from its optimized ones."""
    run = in_litert if target == "litert" else in_onnx_runtime
    return [run(path, x, optimized) for optimized in (False, True)]


def in_onnx_runtime(path, x, optimized):
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: x})


def in_litert(path, x, optimized):
    kernels = OpResolverType.AUTO if optimized else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    file = Interpreter(str(path), experimental_op_resolver_type=kernels)
    index = file.get_input_details()[0]["index"]
    file.resize_tensor_input(index, x.shape)
    file.allocate_tensors()
    file.set_tensor(index, x)
    file.invoke()
    return [file.get_tensor(details["index"]) for details in file.get_output_details()]
