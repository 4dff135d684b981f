"""Norms along the last axis, which ONNX Runtime and TensorRT have kernels for."""

import keras
import numpy as np

from qat_plugin.ir import ops
from qat_plugin.tracing.call import Call, as_array

# Test inputs. Beside the first, any epsilon is negligible, which reveals the factor. The second reveals epsilon.
_LARGE, _SMALL = 2.0**12, 2.0**-30


def norm(call: Call) -> ops.Op:
    layer = call.layer
    centres = isinstance(layer, keras.layers.LayerNormalization)
    is_plain = call.axes(layer.axis) == (len(call.shape) - 1,) and not getattr(layer, "rms_scaling", False)
    if not (is_plain and call.shape[-1]):
        return ops.Opaque(is_normalization=True, may_normalize=True)
    factor, offset = (layer.gamma, layer.beta) if centres else (layer.scale, None)
    epsilon = layer.epsilon or keras.config.epsilon()
    return ops.Norm(centres=centres, epsilon=float(epsilon), factor=call.read(factor), offset=call.read(offset))


def as_rms_norm(call: Call) -> ops.Norm | None:
    """Recognize an RMS norm by its results on test inputs, as each language model has its own class for it."""
    shape = (2, *(size or 3 for size in call.shape[1:]))
    others = keras.tree.flatten((call.node.args[1:], call.node.kwargs))
    if others or not call.shape[-1] or [weight.shape for weight in call.layer.weights] != [shape[-1:]]:
        return None

    def run(x: np.ndarray) -> np.ndarray:
        with keras.StatelessScope():
            return as_array(call.layer(x.astype(np.float32))).astype(float)

    factor, small = (run(np.full(shape, size)).reshape(-1, shape[-1])[0] for size in (_LARGE, _SMALL))
    if not small.any():
        return None
    root_of_epsilon = _SMALL * np.linalg.norm(factor) / np.linalg.norm(small)
    epsilon = float(f"{root_of_epsilon**2:.4g}")
    random = np.random.default_rng(0)
    for size in 1e-3, 1.0, 1e3:
        x = size * random.normal(0.3, 1, shape) * random.uniform(0.2, 5, (*shape[:-1], 1))
        expected = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon) * factor
        if not np.allclose(run(x), expected, rtol=1e-4, atol=1e-6):
            return None
    return ops.Norm(centres=False, epsilon=epsilon, factor=factor.astype(np.float32))
