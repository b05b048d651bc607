"""X as a PyTorch tensor. The rows are mixed as an array, and the model gets tensors again."""

import sys
from collections.abc import Sequence
from typing import Any, Self

from permimp._data.arrays import ArrayTable
from permimp._data.table import Move, Table
from permimp._utils.arrays import Array


def is_tensor(values: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def tensor_to_array(tensor: Any) -> Array:
    if tensor.dtype == sys.modules["torch"].bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    return tensor.numpy(force=True)


class TensorTable(Table):
    """A tensor with one dimension is one feature."""

    def __init__(self, native: Any) -> None:
        self.native = native
        values = tensor_to_array(native)
        self._array = ArrayTable(values[:, None] if values.ndim == 1 else values)
        self.n_rows = self._array.n_rows
        self.n_columns = self._array.n_columns
        self.is_matrix = values.ndim == 2

    def _as_tensor(self, values: Array) -> Any:
        """Return a tensor with the dtype, the device and the dimensions of X."""
        if self.native.ndim == 1 and values.shape[1] == 1:
            values = values[:, 0]
        tensor = sys.modules["torch"].from_numpy(values)
        return tensor.to(self.native.device, self.native.dtype).contiguous()

    @property
    def n_bytes(self) -> int:
        return self._array.n_bytes

    @property
    def row_bytes(self) -> float:
        return self._array.row_bytes

    def mix(self, moves: Sequence[Move]) -> Any:
        return self._as_tensor(self._array.mix(moves))

    def scramble(self, groups: Sequence[Array], donors: Array) -> Any:
        return self._as_tensor(self._array.scramble(groups, donors))

    def select(self, columns: Array) -> Any:
        return self._as_tensor(self._array.select(columns))

    def append(self, other: Self) -> Self:
        return type(self)(self._as_tensor(self._array.append(other._array).native))

    def column(self, j: int) -> Array:
        return self._array.column(j)

    def numeric(self) -> Array:
        return self._array.numeric()
