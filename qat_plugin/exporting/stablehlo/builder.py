"""Assemble a StableHLO function as text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qat_plugin.exporting.storage import INT8_OFFSET
from qat_plugin.numerics.formats import QuantizedArray
from qat_plugin.numerics.qtype import QParams

FLOAT = "f32"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    element: str

    @property
    def type(self) -> str:
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{self.element}>"


def plain_type(dtype: Any) -> str:
    kind = np.dtype(dtype).kind
    if kind == "b":
        return "i1"
    prefix = "ui" if kind == "u" else kind
    return f"{prefix}{8 * np.dtype(dtype).itemsize}"


def activation_type(qparams: QParams) -> str:
    zero_point = qparams.zero_point + (0 if qparams.is_wide else INT8_OFFSET)
    return f"!quant.uniform<{'i16' if qparams.is_wide else 'i8'}:f32, {_number(qparams.scale)}:{zero_point}>"


def channel_type(storage: str, scales: np.ndarray, axis: int) -> str:
    return f"!quant.uniform<{storage}:f32:{axis}, {{{', '.join(map(_number, scales))}}}>"


def _number(value: float) -> str:
    return f"{np.float32(value):.9e}"


def integers(values: Sequence[Any]) -> str:
    return f"array<i64: {', '.join(map(str, values))}>" if len(values) else "array<i64>"


def margins(pairs: Any) -> str:
    return f"dense<{np.asarray(pairs).tolist()}> : tensor<{len(pairs)}x2xi64>"


class Builder:
    def __init__(self) -> None:
        self._lines: list[str] = []

    def op(
        self, name: str, inputs: Sequence[Tensor], shape: Any, element: str, body: str = "", **fields: Any
    ) -> Tensor:
        result = Tensor(f"%{len(self._lines)}", tuple(shape), element)
        attributes = ", ".join(f"{key} = {value}" for key, value in fields.items())
        operands = ", ".join(x.name for x in inputs)
        types = ", ".join(x.type for x in inputs)
        self._lines.append(
            f'{result.name} = "stablehlo.{name}"({operands}){body} {{{attributes}}} : ({types}) -> {result.type}'
        )
        return result

    def constant(self, values: np.ndarray, element: str = "") -> Tensor:
        stored = Tensor("", values.shape, plain_type(values.dtype))
        value = f'dense<"0x{values.tobytes().hex().upper()}"> : {stored.type}'
        return self.op("constant", [], values.shape, element or stored.element, value=value)

    def weights(self, array: QuantizedArray, storage: str) -> Tensor:
        """With a scale for each index of the last axis."""
        return self.constant(array.qvalues, channel_type(storage, array.channel_scales(), array.qvalues.ndim - 1))

    def as_type(self, x: Tensor, element: str) -> Tensor:
        """The same values, or the nearest."""
        if x.element == element:
            return x
        is_quantized = x.element.startswith("!")
        if element == FLOAT:
            return self.op("uniform_dequantize" if is_quantized else "convert", [x], x.shape, FLOAT)
        return self.op("uniform_quantize", [x if is_quantized else self.as_type(x, FLOAT)], x.shape, element)

    def spread(self, x: Tensor, shape: Any, element: str = "") -> Tensor:
        """Broadcast as NumPy does."""
        if x.shape == tuple(shape):
            return x
        axes = integers(range(len(shape) - len(x.shape), len(shape)))
        return self.op("broadcast_in_dim", [x], shape, element or x.element, broadcast_dimensions=axes)

    def floats(self, x: Any) -> Tensor:
        return self.as_type(x, FLOAT) if isinstance(x, Tensor) else self.constant(np.asarray(x, np.float32))

    def each(self, name: str, *operands: Any) -> Tensor:
        """An elementwise op on the values that tensors stand for, and on numbers."""
        inputs = list(map(self.floats, operands))
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        return self.op(name, [self.spread(x, shape) for x in inputs], shape, FLOAT)

    def fold(self, name: str, how: str, x: Any, shape: Any, **fields: Any) -> Tensor:
        """A `reduce` or a `reduce_window`, which combines values by `how`."""
        scalar = "tensor<f32>"
        body = (
            f" ({{ ^bb0(%a: {scalar}, %b: {scalar}): %c = stablehlo.{how} %a, %b : {scalar} "
            f"stablehlo.return %c : {scalar} }})"
        )
        return self.op(
            name, [self.floats(x), self.floats(0 if how == "add" else -np.inf)], shape, FLOAT, body, **fields
        )

    def reshape(self, x: Tensor, shape: Any) -> Tensor:
        return x if x.shape == tuple(shape) else self.op("reshape", [x], shape, x.element)

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> str:
        arguments = ", ".join(f"{x.name}: {x.type}" for x in inputs)
        names = ", ".join(x.name for x in outputs)
        types = ", ".join(x.type for x in outputs)
        body = "".join(f"    {line}\n" for line in (*self._lines, f"return {names} : {types}"))
        return f"module {{\n  func.func @main({arguments}) -> ({types}) {{\n{body}  }}\n}}\n"
