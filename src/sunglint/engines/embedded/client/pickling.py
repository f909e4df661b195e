"""Pickles a value with its large buffers set apart, so that they can be shared without copies."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

from sunglint.core import pickling

INLINE_LIMIT = 100 * 1024
"""Larger values go to the object store; smaller ones travel inside messages."""


class Pickler(pickling.Pickler):
    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.writable: list[pickle.PickleBuffer] = []
        """Those of torch tensors, which have no read-only form."""
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind.__name__ == "Tensor" and kind is getattr(sys.modules.get("torch"), "Tensor", None):
            return self._reduce_tensor(value)
        if kind.__name__ in ("Table", "RecordBatch") and kind.__module__ == "pyarrow.lib":
            return _reduce_arrow(value)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        plain = (
            tensor.device.type == "cpu"
            and tensor.layout == torch.strided
            and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
            and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
            and "numpy" in sys.modules
        )
        if not plain or tensor.nbytes <= INLINE_LIMIT:
            return NotImplemented
        # In memory order, so that a transposed or channels-last tensor keeps its layout.
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        dense = tensor.permute(order).contiguous()
        buffer = pickle.PickleBuffer(dense.reshape(-1).view(torch.uint8).numpy())
        self.writable.append(buffer)
        back = [order.index(axis) for axis in range(len(order))]
        return _load_tensor, (buffer, tensor.dtype, tuple(dense.shape), back)


def _load_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...], order: list[int]) -> Any:
    torch = sys.modules["torch"]  # Unpickling the dtype has imported it.
    return torch.frombuffer(buffer, dtype=dtype).view(shape).permute(order)


def _reduce_arrow(table: Any) -> Any:
    """Arrow pickles a slice together with all that it was cut from. Its IPC format does not."""
    whole = table.get_total_buffer_size()
    if whole <= 4096 or whole <= 1.25 * table.nbytes:
        return NotImplemented
    arrow = sys.modules["pyarrow"]
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return _load_arrow, (sink.getvalue(), isinstance(table, arrow.Table))


def _load_arrow(buffer: Any, is_table: bool) -> Any:
    reader = sys.modules["pyarrow"].ipc.open_stream(buffer)
    return reader.read_all() if is_table else reader.read_next_batch()
