"""What we take for granted of Keras's private parts."""

import subprocess
import sys

import keras
import pytest

from qat_plugin.tracing import keras_private

# The fields that a copy makes afresh. With `keras_private._INHERITED` they are all that Keras 3.12 to 3.16 have.
OF_A_LAYER = """
    _call_has_mask_arg _call_has_training_arg _call_signature _called _dtype_policy _inbound_nodes _is_quantized _layers
    _lock _loss_ids _losses _losses_override _metrics _non_trainable_variables _outbound_nodes _parent_path _path
    _remat_mode _saved_model_arg_spec _saved_model_inputs_spec _seed_generators _self_setattr_tracking _tracked _tracker
    _trainable_variables build call_signature_parameters name quantization_config quantize
"""
OF_A_MODEL = """
    _compile_loss _compile_metrics _compute_loss_has_training_arg _distribute_strategy _initial_epoch _jit_compile
    _loss_tracker _run_eagerly compiled loss predict_function steps_per_execution test_function train_function
    unrolled_steps_per_execution
"""


@pytest.mark.parametrize(("cls", "afresh"), [(keras.Layer, OF_A_LAYER), (keras.Model, OF_A_LAYER + OF_A_MODEL)])
def test_keras_has_no_field_that_the_copier_does_not_know(cls, afresh):
    unknown = set(vars(cls())) - keras_private._INHERITED - set(afresh.split())
    assert not unknown, "If a copy must keep these, add them to keras_private._INHERITED, and otherwise here."


@pytest.mark.slow
@pytest.mark.once
def test_the_package_imports_when_keras_has_moved_its_private_modules():
    program = """
import sys, keras
for name in [name for name in sys.modules if name.startswith("keras.src")]:
    sys.modules[name] = None
import qat_plugin
"""
    subprocess.run([sys.executable, "-c", program], check=True)
