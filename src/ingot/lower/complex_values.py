"""Complex tensors. In a Graph each is two real Values; in memory, one with a last axis of 2."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ingot.ir.builder import Builder
from ingot.ir.graph import TensorType, Value


@dataclass(frozen=True)
class ComplexType(TensorType):
    """The type of a complex tensor. `dtype` is that of its real and imaginary parts."""


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    @property
    def type(self) -> ComplexType:
        return ComplexType(self.real.dtype, self.real.shape)

    def map(self, change: Callable[[Value], Value]) -> Complex:
        return Complex(change(self.real), change(self.imag))


def from_pairs(builder: Builder, pairs: Value) -> Complex:
    return Complex(*(builder.select(pairs, pairs.rank - 1, part) for part in (0, 1)))


def stored_type(type: TensorType) -> TensorType:
    return TensorType(type.dtype, (*type.shape, 2)) if isinstance(type, ComplexType) else type


def stored(builder: Builder, tensor: Value | Complex) -> Value:
    """Returns the tensor's layout in memory, where complex parts are interleaved."""
    if isinstance(tensor, Value):
        return tensor
    columns = tensor.map(lambda part: builder.reshape(part, (*part.shape, 1)))
    return builder.concat([columns.real, columns.imag], tensor.real.rank)


def loaded(builder: Builder, value: Value, is_complex: bool) -> Value | Complex:
    return from_pairs(builder, value) if is_complex else value


def zeros(builder: Builder, type: TensorType) -> Value | Complex:
    zero = builder.full(type.shape, 0, type.dtype)
    return Complex(zero, zero) if isinstance(type, ComplexType) else zero
