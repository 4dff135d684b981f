"""Run by test_beside_a_gpu.py. The first of two CPUs plays the GPU: it is the default device, and it uses XLA."""

import os
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import qat_plugin as qat
from qat_plugin.exporting.verify import agreement

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
os.chdir(sys.argv[1])
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(16, 6, 6, 4)).astype("float32")


def quantized(*stack, **options):
    return qat.quantize(keras.Sequential([keras.Input(x.shape[1:]), *stack]), calibration_data=x, **options)


with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    qat.export(quantized(layers.Conv2D(4, 1)), "in_scope", format="onnx", validation_data=x)

real_device = tf.device
tf.device = lambda name: real_device("CPU:1" if name == "CPU" else name)
keras.Model._resolve_auto_jit_compile = lambda _: True

# Keras compiles a grouped convolution with XLA, even in the layer check.
qmodel = quantized(layers.Conv2D(4, 1), layers.Conv2D(4, 3, groups=2, name="g"), rules=[qat.Rule("g", skip=True)])
qat.export(qmodel, "grouped", format="onnx", validation_data=x)
# Past this error, the frozen graph is run too.
agreement.ALWAYS_ACCEPTED = 1e-4
qmodel = quantized(layers.Conv2D(4, 3), layers.Softmax(), target="litert")
qat.export(qmodel, "softmax", format="litert", validation_data=x)
