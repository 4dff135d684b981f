"""Fourier transforms reach ONNX, and `quantize` foretells the calls that do not."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import qat_plugin as qat
from tests.exporting.runtimes import export_for, in_onnx_runtime
from tests.shapes import chain
from tests.support import error, inputs_for, once, outputs, quantizers


def filtered(x):
    spectrum = tf.signal.stft(x, 12, 6, 16)
    return tf.signal.inverse_stft(spectrum * tf.math.conj(spectrum) - 2j * spectrum, 12, 6, 16)


def shifted(x):
    spectrum = tf.signal.fftshift(tf.signal.fft(tf.cast(x, tf.complex64)), -1)
    return tf.cast(tf.concat([tf.square(spectrum) / (3 + 4j), spectrum], -1), tf.float32)


FRONT_ENDS = {
    "mfcc": lambda: layers.Lambda(lambda x: tf.signal.mfccs_from_log_mel_spectrograms(tf.reshape(x, (-1, 4, 16)))),
    "shifted": lambda: layers.Lambda(shifted, output_shape=(128,)),
    # Its number of frames comes from the division of a negative integer.
    "padded": lambda: layers.Lambda(lambda x: tf.abs(tf.signal.stft(x, 12, 7, pad_end=True)), output_shape=(None, 9)),
    "mel": lambda: layers.MelSpectrogram(32, 16, sampling_rate=8000, num_mel_bins=4, max_freq=3800),
    "stft": lambda: layers.Lambda(lambda x: ops.concatenate(ops.stft(x, 20, 8, 30), -1)),
    "prime": lambda: layers.Lambda(lambda x: ops.irfft(ops.rfft(x, 31), 31)),
    "magnitude": lambda: layers.Lambda(lambda x: tf.abs(tf.signal.stft(x, 12, 6)[..., 1:]), output_shape=(None, 8)),
    "filtered": lambda: layers.Lambda(filtered, output_shape=(60,)),
    "convolved": lambda: keras.Sequential([layers.Reshape((-1, 1)), layers.STFTSpectrogram("log", 16, 8)]),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("target", "format", "length", "names"),
    [
        ("onnxruntime", "onnx", None, ["mel", "magnitude", "padded"]),
        once("tensorrt", "onnx", 64, ["stft", "prime", "filtered", "convolved", "mfcc", "shifted"]),
        once("tensorrt", "tensorrt", 64, ["mel"]),
    ],
)
def test_spectrograms_are_what_keras_computes(target, format, length, names, tmp_path, without_float_file):
    sound = keras.Input((length,))
    spectra = [FRONT_ENDS[name]()(sound) for name in names]
    model = keras.Model(sound, [layers.Dense(2)(ops.mean(spectra[0], 2)), *spectra[1:]])
    x = inputs_for(model, 4, free=64)
    qmodel = qat.quantize(model, calibration_data=x, target=target)
    report = qat.export(qmodel, tmp_path / "file", format=format, validation_data=x)
    if names[1:]:
        assert error(outputs(qmodel, x)[1:], in_onnx_runtime(report.path, x, optimized=True)[1:]) < 1e-4
    assert report.relative_error < 0.01


@pytest.mark.once
def test_negative_integers_are_divided_as_in_keras(tmp_path):
    def divided(x):
        whole = tf.cast(10 * x, tf.int32)
        return tf.cast(tf.concat([whole // 3, whole % 3, whole // -3, whole % -3], -1), tf.float32)

    x = keras.Input((4,))
    qmodel = qat.quantize(keras.Model(x, [layers.Dense(2)(x), layers.Lambda(divided)(x)]), "w8")
    x = inputs_for(qmodel)
    report = qat.export(qmodel, tmp_path / "file", format="onnx")
    assert (outputs(qmodel, x)[1] == in_onnx_runtime(report.path, x, optimized=True)[1]).all()


@pytest.mark.slow_after(1)
@pytest.mark.once
@pytest.mark.parametrize(
    ("target", "last"),
    [
        ("onnxruntime", lambda: layers.Lambda(tf.linalg.inv, output_shape=(3, 3))),
        ("tensorrt", lambda: layers.Dense(3, activation=tf.math.digamma)),
        ("litert", lambda: layers.Lambda(tf.linalg.inv, output_shape=(3, 3))),
        ("tensorrt", lambda: layers.Lambda(lambda x: x.numpy(), output_shape=(3, 3))),
        ("litert", lambda: layers.Lambda(lambda x: x.__array__(), output_shape=(3, 3))),
    ],
)
def test_a_call_that_the_converter_lacks_is_told_before_training(target, last, tmp_path):
    with pytest.warns(qat.QATWarning, match="export will refuse this model") as told:
        qmodel = qat.quantize(chain((3, 3), layers.Dense(3), last()), target=target)
    for quantizer in quantizers(qmodel).values():
        quantizer.set_scale(0.1)
    with pytest.raises(qat.QATError) as refusal:
        export_for(target, qmodel, tmp_path / "file")
    assert str(refusal.value)[:40] in str(told[-1].message)
