"""Run by test_train.py with a step, a signal, a number of devices, and then the arguments of qat-plugin.

The process signals itself during that step, so that the moment does not depend on timing.
"""

import os
import signal
import sys

import tensorflow as tf

from qat_plugin.cli.main import main
from qat_plugin.cli.training import fitting
from qat_plugin.data.pipeline import Pipeline

step, sent, devices = map(int, sys.argv[1:4])
# A background job inherits that Ctrl-C is ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
if devices > 1:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * devices)

    class OnCpus(tf.distribute.MirroredStrategy):
        def __init__(self):
            super().__init__([f"CPU:{index}" for index in range(devices)])

    tf.distribute.MirroredStrategy = OnCpus


def stop(self, batch, logs=None):
    if self.own_epoch * self.params["steps"] + batch + 1 == step:
        os.kill(os.getpid(), sent)


def begin(self, epoch, logs=None, own=fitting._Resumable.on_epoch_begin):
    self.own_epoch = epoch
    own(self, epoch, logs)


def epochs(self, source, numbers, skip, share, own=Pipeline.epochs):
    print("reads", share)
    return own(self, source, numbers, skip, share)


fitting._Resumable.on_train_batch_begin, fitting._Resumable.on_epoch_begin, Pipeline.epochs = stop, begin, epochs
sys.exit(main(sys.argv[4:]))
