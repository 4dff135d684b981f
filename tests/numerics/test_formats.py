"""FP8, FP4 and blocks, each against an implementation that is not ours."""

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from qat_plugin.numerics.blocks import fake_quantize_blocks, least_error_scales, storable
from qat_plugin.numerics.elementwise import nearest, snap_elementwise
from qat_plugin.numerics.fake_quant import fake_quantize, snap
from qat_plugin.numerics.formats import bit_patterns
from qat_plugin.numerics.qtype import FP4, FP8, NVFP4, QType, unit_of_scales

pytestmark = pytest.mark.once
FLOATS = [(FP8, "float8_e4m3fn", "FLOAT8E4M3FN"), (FP4, "float4_e2m1fn", "FLOAT4E2M1")]
INT4 = QType(4)


def every_qvalue(qtype, name):
    qvalues = np.arange(2**qtype.bits, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float32)
    return np.unique(qvalues[np.isfinite(qvalues)])


def hard_values(qtype, name):
    """Each quantized value, each tie, their neighbours, and values beyond the ends."""
    qvalues = every_qvalue(qtype, name)
    values = np.concatenate(
        [qvalues, (qvalues[1:] + qvalues[:-1]) / 2, qvalues * 1.5, np.float32([1e-30, 1e30, -1e30])]
    )
    return np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])


def cast(values, name):
    return values.astype(getattr(ml_dtypes, name)).astype(np.float32)


@pytest.mark.parametrize(("qtype", "name", "_"), FLOATS)
def test_float_values_are_those_of_ml_dtypes(qtype, name, _):
    values = hard_values(qtype, name)
    expected = np.clip(values, qtype.low, qtype.high).astype(getattr(ml_dtypes, name))
    np.testing.assert_array_equal(nearest(values, qtype), expected.astype(np.float32))
    np.testing.assert_array_equal(qtype.nearest(values), expected.astype(np.float32))
    np.testing.assert_array_equal(bit_patterns(qtype.nearest(values), qtype), expected.view(np.uint8))


@pytest.mark.parametrize(("qtype", "name", "onnx_type"), FLOATS)
@given(scale=st.floats(2**-12, 16, width=32))
def test_training_rounds_as_onnx_defines_it(qtype, name, onnx_type, scale):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale"], ["qvalues"], output_dtype=getattr(TensorProto, onnx_type)),
        helper.make_node("DequantizeLinear", ["qvalues", "scale"], ["y"]),
    ]
    x, given, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("x", "scale", "y"))
    model = helper.make_model(
        helper.make_graph(nodes, "", [x, given], [y]), opset_imports=[helper.make_opsetid("", 23)]
    )
    scale = np.asarray(scale, np.float32)
    values = hard_values(qtype, name) * scale
    (expected,) = ReferenceEvaluator(model).run(None, {"x": values, "scale": scale})
    np.testing.assert_array_equal(fake_quantize(tf.constant(values), tf.constant(scale), qtype), expected)


@given(seed=st.integers(0, 999), size=st.floats(2**-10, 2**10))
def test_nvfp4_is_fp4_in_blocks_of_sixteen_with_fp8_scales(seed, size):
    random = np.random.default_rng(seed)
    x = (size * random.normal(size=(6, 16)) * random.uniform(0.05, 1, (6, 1))).astype(np.float32)
    largest = np.abs(x).max() / np.float32(6)
    unit = np.float32(unit_of_scales(largest))
    scales = cast(np.abs(x).max(1, keepdims=True) * np.float32(1 / 6) / unit, "float8_e4m3fn") * unit
    expected = cast(np.clip(x / scales, -6, 6), "float4_e2m1fn") * scales
    np.testing.assert_array_equal(snap_elementwise(x.reshape(2, 48), largest, NVFP4), expected.reshape(2, 48))


def test_blocks_get_the_integer_values_of_the_real_op():
    blocks = np.random.default_rng(0).normal(size=(1, 3, 32, 5)).astype(np.float32)
    scales = least_error_scales(blocks, INT4)
    rounded = fake_quantize_blocks(blocks, scales, scales, INT4, tf.zeros_like(scales))
    for index in range(3):
        np.testing.assert_allclose(rounded[0, index], snap(blocks[0, index], scales[0, index, 0], INT4), atol=1e-6)
    covering = np.abs(blocks).max(2, keepdims=True) / 7
    assert np.square(rounded - blocks).sum() < 0.9 * np.square(np.round(blocks / covering) * covering - blocks).sum()


def test_a_blocks_scale_gets_the_gradient_of_a_factor():
    blocks, upstream = np.random.default_rng(0).normal(size=(2, 1, 2, 32, 3)).astype(np.float32)
    scales = least_error_scales(blocks, INT4)
    weights, log_scale = tf.Variable(blocks), tf.Variable(tf.zeros_like(scales))
    with tf.GradientTape(persistent=True) as tape:
        rounded = fake_quantize_blocks(weights + 0, scales, scales, INT4, log_scale + 0)
        ours, plain = upstream * rounded, upstream * tf.stop_gradient(rounded) * tf.exp(log_scale)
    np.testing.assert_array_equal(tape.gradient(ours, weights), upstream)
    np.testing.assert_allclose(tape.gradient(ours, log_scale), tape.gradient(plain, log_scale), rtol=1e-5)


def test_a_blocks_scale_survives_both_16_bit_types():
    scales = storable(np.geomspace(1e-9, 100, 999, dtype=np.float32), INT4).numpy()
    for dtype in np.float16, ml_dtypes.bfloat16:
        np.testing.assert_array_equal(scales.astype(dtype).astype(np.float32), scales)
