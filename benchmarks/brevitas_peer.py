"""A quantized Keras classifier rebuilt in Brevitas, and its training. It needs `pip install torch brevitas==0.13.4`.

The copy has the float weights and penalties of ours, and a quantizer of the same width and sign wherever ours has one.
All else is Brevitas's: weights round to the nearest integer, and each scale is a parameter that starts at the least
squared error. Scales are learned as logarithms, as in Brevitas's own ImageNet examples.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import torch
from brevitas import nn as qnn
from brevitas.graph.calibrate import calibration_mode, quantization_status_manager
from brevitas.inject.enum import RestrictValueType
from brevitas.quant.scaled_int import Int8ActPerTensorFloatMSE, Int8WeightPerChannelFloatMSE
from torch import nn

from qat_plugin.in_place.flat_view import trace_quantized
from qat_plugin.layers.activation import ActivationQuantizer
from qat_plugin.layers.quantized_layer import QuantizedLayer
from qat_plugin.numerics.qtype import QType
from qat_plugin.tracing.graph import Node
from qat_plugin.tracing.inference import true_float32

# Keras's default.
_ADAM_EPSILON = 1e-7
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Network(nn.Module):
    """It takes images with their channels last, and leaves out a final softmax."""

    def __init__(self, qmodel: keras.Model, log_scales: bool) -> None:
        super().__init__()
        self.domain = RestrictValueType.LOG_FP if log_scales else RestrictValueType.FP
        self.penalties: list[tuple[nn.Parameter, Any]] = []
        graph = trace_quantized(qmodel, "the benchmark")
        tensors = [graph.inputs[0], *(node.outputs[0] for node in graph.nodes)]
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        self.sources = [[places[id(tensor)] for tensor in node.inputs] for node in graph.nodes]
        self.steps = nn.ModuleList(map(self._module, graph.nodes))
        self.ends_in_softmax = _activation_of(graph.nodes[-1].op) == "softmax"
        self.to(_DEVICE, memory_format=torch.channels_last).eval()

    def forward(self, images: np.ndarray) -> torch.Tensor:
        # Only the strides change, which leaves the images in torch's channels_last format.
        values = [torch.tensor(images, device=_DEVICE).permute(0, 3, 1, 2)]
        for step, sources in zip(self.steps, self.sources, strict=True):
            values.append(step(*(values[source] for source in sources)))
        return values[-1]

    @torch.no_grad()
    def predict_on_batch(self, images: np.ndarray) -> np.ndarray:
        outputs = self(images)
        return (outputs.softmax(-1) if self.ends_in_softmax else outputs).cpu().numpy()

    def penalty(self) -> torch.Tensor:
        terms = (regularizer.l2 * weight.square().sum() for weight, regularizer in self.penalties)
        return sum(terms, torch.zeros((), device=_DEVICE))

    @torch.no_grad()
    def check_against(self, model: keras.Model, images: np.ndarray) -> None:
        """Without rounding, it must give the outputs and the penalty of the float model."""
        unrounded = quantization_status_manager(
            self, disable_act_quant=True, disable_weight_quant=True, is_training=False
        )
        with unrounded, torch.backends.cudnn.flags(enabled=True, allow_tf32=False), true_float32():
            outputs = self.predict_on_batch(images)
            expected = model(keras.tree.pack_sequence_as(model.input, [images]), training=False)
        np.testing.assert_allclose(outputs, expected, atol=1e-4, err_msg="The copy computes something else.")
        penalty = float(sum(model.losses))
        np.testing.assert_allclose(self.penalty().item(), penalty, rtol=1e-4, err_msg="The copy has another penalty.")

    @torch.no_grad()
    def calibrate(self, batches: list[np.ndarray]) -> None:
        with calibration_mode(self):
            for images in batches:
                self(images)
        # The kernels' scales start at their first rounding.
        self.eval()(batches[0][:1])

    def save_weights(self, path: Path) -> None:
        torch.save(self.state_dict(), path)

    def load_weights(self, path: Path) -> None:
        self.load_state_dict(torch.load(path, _DEVICE))

    def fit(self, batches: Iterable[Any], rates: list[float], sgd_momentum: float | None) -> None:
        """One step for each of the `rates`, by Adam unless there is a momentum for SGD."""
        if sgd_momentum is None:
            optimizer = torch.optim.Adam(self.parameters(), eps=_ADAM_EPSILON, foreach=True)
        else:
            optimizer = torch.optim.SGD(self.parameters(), momentum=sgd_momentum, foreach=True)
        self.train()
        total = 0.0
        for rate, (images, labels) in zip(rates, batches, strict=False):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            targets = torch.tensor(labels, device=_DEVICE).long()
            loss = nn.functional.cross_entropy(self(images), targets) + self.penalty()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"{len(rates)} steps - loss: {total / len(rates):.4f}")
        self.eval()

    def _module(self, node: Node) -> nn.Module:
        match layer := node.op:
            case ActivationQuantizer():
                return qnn.QuantIdentity(self._quantizer(Int8ActPerTensorFloatMSE, layer.qtype))
            case QuantizedLayer():
                return self._kernel_layer(layer, node.inputs[0].shape)
            case keras.layers.BatchNormalization():
                return _batch_norm(layer)
            case keras.layers.Activation():
                return _activation(layer)
            case keras.layers.ReLU():
                return nn.ReLU() if layer.max_value is None else nn.Hardtanh(0.0, layer.max_value)
            case keras.layers.Add():
                return _Function(torch.add)
            case keras.layers.ZeroPadding2D():
                return _padding(*layer.padding)
            case keras.layers.AveragePooling2D():
                return nn.AvgPool2d(layer.pool_size, layer.strides)
            case keras.layers.GlobalAveragePooling2D():
                return _Function(lambda x: x.mean((2, 3)))
            case keras.layers.Flatten():
                return _Function(lambda x: x.movedim(1, -1).flatten(1))
        raise NotImplementedError(f"{node.name!r} is a {type(layer).__name__}. Add that class to Network._module.")

    def _quantizer(self, base: Any, qtype: QType) -> Any:
        if qtype.asymmetric or qtype.is_float:
            raise NotImplementedError(f"Brevitas is set up for symmetric integers, but the scheme has {qtype}.")
        levels = {"bit_width": qtype.bits, "signed": not qtype.unsigned, "narrow_range": qtype.narrow}
        # For logarithms, Brevitas would try negative scales too, and start from NaN.
        return base.let(**levels, restrict_scaling_type=self.domain, restrict_scale_positive=True)

    def _kernel_layer(self, wrapper: QuantizedLayer, input_shape: tuple[int, ...]) -> nn.Module:
        layer = wrapper.layer
        kernel, *bias = map(torch.tensor, layer.get_weights())
        common = {"bias": bool(bias), "weight_quant": self._quantizer(Int8WeightPerChannelFloatMSE, wrapper.qtype)}
        before = []
        if isinstance(layer, keras.layers.Dense):
            module, kernel = qnn.QuantLinear(*kernel.shape, **common), kernel.T
        else:
            groups = input_shape[-1] if isinstance(layer, keras.layers.DepthwiseConv2D) else layer.groups
            kernel = kernel.reshape(*layer.kernel_size, input_shape[-1] // groups, -1).permute(3, 2, 0, 1)
            sides = _padded_sides(layer, input_shape)
            if all(first == last for first, last in sides):
                common["padding"] = tuple(first for first, _ in sides)
            else:
                before.append(_padding(*sides))
            sizes = input_shape[-1], len(kernel), layer.kernel_size, layer.strides
            module = qnn.QuantConv2d(*sizes, groups=groups, **common)
        for own, value, variable in zip((module.weight, module.bias), (kernel, *bias), layer.weights, strict=False):
            own.data.copy_(value)
            if variable.regularizer is not None:
                self.penalties.append((own, variable.regularizer))
        return nn.Sequential(*before, module, _activation(layer))


class _Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


def _activation_of(layer: keras.Layer) -> str:
    layer = layer.layer if isinstance(layer, QuantizedLayer) else layer
    return getattr(layer, "activation", keras.activations.linear).__name__


def _activation(layer: keras.Layer) -> nn.Module:
    return {"linear": nn.Identity, "softmax": nn.Identity, "relu": nn.ReLU, "relu6": nn.ReLU6}[_activation_of(layer)]()


def _batch_norm(layer: keras.layers.BatchNormalization) -> nn.Module:
    norm = nn.BatchNorm2d(layer.gamma.shape[0], layer.epsilon, momentum=1 - layer.momentum)
    for own, value in zip((norm.weight, norm.bias, norm.running_mean, norm.running_var), layer.weights, strict=True):
        own.data.copy_(torch.tensor(value.numpy()))
    return norm


def _padded_sides(layer: keras.Layer, input_shape: tuple[int, ...]) -> list[tuple[int, int]]:
    """The rows above and below, and the columns left and right. Keras puts an odd one last."""
    sides = []
    for size, window, stride in zip(input_shape[1:3], layer.kernel_size, layer.strides, strict=True):
        total = max(window - (size % stride or stride), 0) if layer.padding == "same" else 0
        sides.append((total // 2, total - total // 2))
    return sides


def _padding(rows: tuple[int, int], columns: tuple[int, int]) -> nn.Module:
    return nn.ZeroPad2d((*columns, *rows))
