"""Fit a scheme of blocks or of floats to each layer, and refuse what the target cannot run.

Runtimes have 4-bit kernels with blocks for matrix products only. Under such a scheme, a kernel that cannot have blocks
gets 8 bits and a scale per channel, and so do the first and last layers if the scheme widens them.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from qat_plugin.errors import QATError, warn
from qat_plugin.ir import ops
from qat_plugin.ir.program import Instruction, Program
from qat_plugin.numerics.blocks import summed_axes
from qat_plugin.numerics.qtype import BYTE_BITS, FP4, FP8, NVFP4, QType
from qat_plugin.planning.schemes import FewBitScheme, FloatScheme, Scheme
from qat_plugin.planning.settings import Choice
from qat_plugin.planning.structure import Structure
from qat_plugin.planning.support import Target
from qat_plugin.planning.widths import weight_bits

Choices = Mapping[Instruction, Choice]

# The block sizes that a scheme may ask for. Of the two TensorRTs, only RTX takes the last.
_INTEGER_BLOCKS = 128, 64, 32
_FOR_RTX = f"For TensorRT-RTX alone, you may ask for block_size={_INTEGER_BLOCKS[-1]}."


def fitted(program: Program, choices: Choices, target: Target) -> tuple[Choices, Target]:
    """The choices and the target to plan with. A choice keeps its `block_size` only if its kernel gets blocks."""
    if any(isinstance(choice.scheme, FewBitScheme) for choice in choices.values()):
        choices = _with_full_ranges(Structure(program), choices)
    has_floats = any(isinstance(choice.scheme, FloatScheme) for choice in choices.values())
    if has_floats:
        if target.with_floats is None:
            raise QATError(
                f'The target {target.name} has no FP8 or FP4 kernels. Pass target="tensorrt", or another scheme.'
            )
        target = target.with_floats
    elif not _has_blocks(choices):
        return choices, target
    structure = Structure(program)
    check = _check_floats if has_floats else _check_integers
    for node, choice in choices.items():
        check(node, choice.scheme)
    # A tied table is a first layer in one call and a last one in the other, and has one format.
    ends = {node.name for node in choices if structure.is_first_or_last(node)}

    def with_blocks_from(least: int) -> Choices:
        schemes = {node: _scheme_of(node, each, node.name in ends, least) for node, each in choices.items()}
        return {node: replace(each, scheme=schemes[node]) for node, each in choices.items()}

    found = with_blocks_from(target.least_block_size)
    if _has_blocks(found) or not _has_blocks(choices):
        return found, target
    if not _has_blocks(with_blocks_from(_INTEGER_BLOCKS[-1])):
        raise QATError(
            "No kernel of this model can have blocks. They need a dense layer or an embedding of at most 4 bits, "
            "between the first and the last layer, whose inputs are a multiple of "
            + (f'{NVFP4.dynamic_block}. Use "fp8".' if has_floats else f'{_INTEGER_BLOCKS[-1]}. Use "w4" or "w4a8".')
        )
    warn(
        f"No kernel of this model has inputs for two or more blocks of {target.least_block_size}, the smallest that "
        f"full TensorRT takes, so none gets blocks. summary(qmodel) shows their bits. {_FOR_RTX}"
    )
    return found, target


def _has_blocks(choices: Choices) -> bool:
    return any(choice.scheme.block_size for choice in choices.values())


def _with_full_ranges(structure: Structure, choices: Choices) -> Choices:
    full = {
        node: replace(choice, scheme=replace(choice.scheme, narrow_range=False))
        for node, choice in choices.items()
        if isinstance(node.op, ops.Weighted)
        and QType(weight_bits(structure, node, choice)).needs_every_qvalue
        and not choice.sets("narrow_range")
    }
    return {**choices, **full}


def _check_integers(node: Instruction, scheme: Scheme) -> None:
    if scheme.activation_bits:
        raise QATError(
            f"No runtime has kernels for weights in blocks beside integer activations, as {node.name!r} would get. "
            'Pass activation_bits=None, as "w4-block" does, or leave out block_size.'
        )
    if scheme.block_size not in (None, *_INTEGER_BLOCKS):
        raise QATError(
            f"The runtimes have no kernels for blocks of {scheme.block_size}, as {node.name!r} would get. Choose "
            f"block_size from {', '.join(map(str, _INTEGER_BLOCKS[::-1]))}."
        )


def _check_floats(node: Instruction, scheme: Scheme) -> None:
    is_known = {scheme.weight_bits, scheme.activation_bits} <= {FP4.bits, FP8.bits, None}
    if not is_known or scheme.block_size not in (None, NVFP4.dynamic_block) or scheme.quantize_output:
        raise QATError(
            f"A rule asks more of {node.name!r} than FP8 and NVFP4 have. They take 8 or 4 bits, blocks of "
            f"{NVFP4.dynamic_block}, and no quantize_output."
        )


def _scheme_of(node: Instruction, choice: Choice, is_at_an_end: bool, least: int) -> Scheme:
    scheme = choice.scheme
    is_float = isinstance(scheme, FloatScheme)
    byte_activations = BYTE_BITS if scheme.activation_bits else None
    is_asked = choice.sets("block_size") and scheme.block_size
    size = scheme.block_size or (NVFP4.dynamic_block if is_float else None)
    if size is None or not isinstance(node.op, ops.Weighted):
        return replace(scheme, block_size=None, activation_bits=byte_activations)
    is_widened = is_at_an_end and scheme.first_last_bits and not (choice.sets("weight_bits") or is_asked)
    sizes = _sizes(size, is_float, least)
    obstacle = _obstacle(node, scheme, sizes)
    if obstacle and is_asked:
        smaller = "" if is_float or _obstacle(node, scheme, [_INTEGER_BLOCKS[-1]]) else f" {_FOR_RTX}"
        raise QATError(f"{node.name!r} cannot have blocks, as {obstacle}. Take it out of {choice.rule!r}.{smaller}")
    if obstacle or is_widened:
        bits = BYTE_BITS if is_float or not choice.sets("weight_bits") else scheme.weight_bits
        return replace(
            scheme,
            weight_bits=bits,
            activation_bits=byte_activations,
            narrow_range=True,
            first_last_bits=None,
            block_size=None,
        )
    if scheme.activation_bits not in (None, FP4.bits):
        raise QATError(
            f"TensorRT has no kernel for FP4 weights on FP8 inputs, as {node.name!r} would get. Give both 8 bits."
        )
    inputs = _summed(node.op)
    largest = next(each for each in sizes if _divides(each, inputs))
    return replace(scheme, first_last_bits=None, block_size=largest)


def _sizes(asked: int, is_float: bool, least: int) -> list[int]:
    """The block sizes to try, largest first. An integer kernel gets a smaller one if `asked` does not divide it."""
    return [asked] if is_float else [size for size in _INTEGER_BLOCKS if min(least, asked) <= size <= asked]


def _divides(size: int, count: int) -> bool:
    """At least two blocks are needed: TensorRT mistakes a single one for per-channel, and then computes in float."""
    return count % size == 0 and count > size


def _summed(op: ops.Weighted) -> int:
    return math.prod(op.layout.shape[axis] for axis in summed_axes(len(op.layout.shape), op.layout.channel_axes))


def _obstacle(node: Instruction, scheme: Scheme, sizes: list[int]) -> str:
    op = node.op
    axes = summed_axes(len(op.layout.shape), op.layout.channel_axes)
    if not QType(scheme.weight_bits).packs or not scheme.per_channel:
        return "it has more than 4 bits, or per_channel=False"
    if not (isinstance(op, ops.MatMul | ops.Einsum | ops.Lookup) and op.exact):
        return "it is no stock dense layer or embedding"
    if isinstance(op, ops.Einsum):
        summed = "".join(op.axes[1][axis] for axis in axes)
        if op.stacked_axes or not summed or summed not in op.axes[1] or not op.axes[0].endswith(summed):
            return "it is no product of its input's last axes with one matrix"
    # Blocks of activations lie along the last axis.
    length = op.layout.shape[axes[-1]] if scheme.activation_bits else _summed(op)
    fits = length % sizes[-1] == 0 and _divides(sizes[-1], _summed(op))
    return "" if fits else f"its {length} inputs do not make two or more blocks of {sizes[-1]}"
