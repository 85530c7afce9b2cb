"""Products with a constant sparse matrix, which work under `torch.vmap` as torch's sparse tensors don't."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Pattern(nn.Module):
    """Where a matrix has entries, by row and by column. It is a module so that it moves between devices."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        """The entries are in the order of their rows."""
        super().__init__()
        self.by_column = nn.Buffer(columns.argsort(stable=True))
        self.columns, self.rows = nn.Buffer(columns.contiguous()), nn.Buffer(rows[self.by_column])
        self.row_starts, self.column_starts = (
            nn.Buffer(F.pad(places.bincount(minlength=size).cumsum(0), (1, 0)))
            for places, size in zip((rows, columns), shape, strict=True)
        )


@dataclass(frozen=True)
class Sparse:
    pattern: Pattern
    values: Tensor  # they get no gradient

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _Product.apply(dense.to(self.values.dtype), self.values, self.pattern)


def weighted_sums(dense: Tensor, places: Tensor, starts: Tensor, values: Tensor) -> Tensor:
    # On a CPU, this kernel is up to three times as fast as a product with a CSR tensor.
    table = dense.detach().contiguous()
    return F.embedding_bag(places, table, starts, mode="sum", per_sample_weights=values, include_last_offset=True)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(dense: Tensor, values: Tensor, pattern: Pattern) -> Tensor:
        return weighted_sums(dense, pattern.columns, pattern.row_starts, values.contiguous())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.values, ctx.pattern = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        pattern = ctx.pattern
        values = ctx.values.index_select(0, pattern.by_column)
        return weighted_sums(gradient, pattern.rows, pattern.column_starts, values), None, None

    @staticmethod
    def vmap(info: Any, dims: Any, dense: Tensor, values: Tensor, pattern: Pattern) -> tuple[Tensor, int]:
        if dims[1] is None:  # the members share the matrix, so they make one wide product
            side_by_side = dense.movedim(dims[0], 1)
            wide = _Product.apply(side_by_side.flatten(1), values, pattern)
            return wide.unflatten(1, side_by_side.shape[1:]), 1
        each = [dense] * info.batch_size if dims[0] is None else dense.unbind(dims[0])
        return torch.stack(
            [_Product.apply(*pair, pattern) for pair in zip(each, values.unbind(dims[1]), strict=True)]
        ), 0
