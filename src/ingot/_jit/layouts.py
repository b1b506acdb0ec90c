"""Lets a Graph read and write tensors where eager PyTorch keeps them, whatever their strides."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ingot.ir import indexing, sizes
from ingot.ir.builder import Builder
from ingot.ir.graph import TensorType, Value
from ingot.ir.primitives import concrete
from ingot.ir.sizes import Shape, Symbol
from ingot.lower import complex_values
from ingot.lower.complex_values import Complex, ComplexType
from ingot.lower.symbolic import SizeTable


@dataclass(frozen=True)
class TensorLayout:
    """A tensor's metadata, for concrete sizes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def matches_type(self, tensor: torch.Tensor) -> bool:
        return (tensor.shape, tensor.dtype, tensor.device) == (self.shape, self.dtype, self.device)

    def matches_layout(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor`, which has this shape, has this device and these strides."""
        plain = not tensor.is_neg() and not tensor.is_conj() and tensor.device == self.device
        return plain and self.has_strides(tensor.stride())

    def has_strides(self, strides: tuple[int, ...]) -> bool:
        """Whether these strides give every element the same address as ours do."""
        rows = zip(self.shape, self.strides, strides, strict=True)
        return 0 in self.shape or all(size == 1 or ours == theirs for size, ours, theirs in rows)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        target = self.empty()
        if tensor.is_cpu and not target.is_cpu and tensor.numel() == 1:
            return target.fill_(tensor.item())  # A copy would wait for the device.
        unexpanded = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        target[unexpanded].copy_(tensor.detach()[unexpanded])
        return target


@dataclass(frozen=True)
class SymbolicLayout:
    """A tensor's metadata, with symbolic sizes and strides."""

    type: TensorType
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(example: torch.Tensor, table: SizeTable) -> "SymbolicLayout":
        strides = table.shape(example.stride())
        return SymbolicLayout(table.type(example), strides, example.dtype, example.device)

    @cached_property
    def order(self) -> list[int]:
        """The axes, outermost first."""
        shape, axes = self.type.shape, range(len(self.strides))
        nontrivial = [axis for axis in axes if shape[axis] != 1]
        ranked = iter(sorted(nontrivial, key=lambda axis: -sizes.typical(self.strides[axis])))
        return [next(ranked) if axis in nontrivial else axis for axis in axes]

    @cached_property
    def dense(self) -> "SymbolicLayout":
        """This layout with the axes in the same order, but without gaps or repeated elements."""
        return replace(self, strides=indexing.dense_strides(self.type.shape, self.order))

    @property
    def is_dense(self) -> bool:
        rows = zip(self.type.shape, self.strides, self.dense.strides, strict=True)
        return 0 in self.type.shape or all(size == 1 or x == dense for size, x, dense in rows)

    def at(self, known: Mapping[Symbol, int]) -> TensorLayout:
        shape, strides = concrete(self.type.shape, known), concrete(self.strides, known)
        return TensorLayout(shape, strides, self.dtype, self.device)

    def read(self, builder: Builder) -> Value | Complex:
        """Adds a parameter for the tensor's memory, and returns the tensor as a view of it."""
        shape, counters = self.type.shape, indexing.axes(self.type.shape)
        if self.is_dense:
            memory = tuple(shape[axis] for axis in self.order)
            index = tuple(counters[axis] for axis in self.order)
        else:
            last = indexing.address(tuple(size - 1 for size in shape), self.strides)
            memory = ((last + 1) * sizes.minimum(1, self.type.numel),)
            index = (indexing.address(counters, self.strides),)
        is_complex = isinstance(self.type, ComplexType)
        param = builder.param(complex_values.stored_type(type(self.type)(self.type.dtype, memory)))
        whole = complex_values.loaded(builder, param, is_complex)
        if isinstance(whole, Complex):
            return whole.map(lambda part: builder.view(part, shape, index))
        return builder.view(whole, shape, index)

    def from_port(self, port: torch.Tensor) -> torch.Tensor:
        """Undoes `written`."""
        whole = torch.view_as_complex(port) if self.dtype.is_complex else port
        return whole.permute([self.order.index(axis) for axis in range(len(self.order))])

    def written(self, builder: Builder, tensor: Value | Complex) -> Value:
        """Returns the value for an output port, such that the tensor has the `dense` layout."""
        stored = complex_values.stored(builder, tensor)
        return builder.permute(stored, [*self.order, *range(len(self.order), stored.rank)])
