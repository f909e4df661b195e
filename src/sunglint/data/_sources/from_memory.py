"""The functions that create a dataset from what a program already holds. None starts a task."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sunglint.core import session
from sunglint.core.refs import ObjectRef
from sunglint.data._arguments import optional_number, whole_number
from sunglint.data._blocks import batches, foreign, python_objects
from sunglint.data._blocks.block import Block, BlockInfo, Piece, compact, concat, resize
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Read, Source, Stored
from sunglint.data._sources import memory
from sunglint.data._sources.read_api import requested_blocks
from sunglint.data.context import DataContext
from sunglint.data.dataset import Dataset, MaterializedDataset

_STREAMED_ROWS = 256


def range(
    n: int,
    *,
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """The integers from 0 up to `n`, in the column "id"."""
    source = memory.RangeSource(whole_number(n, "n", least=0))
    return _lazy(source, requested_blocks(parallelism, override_num_blocks), concurrency)


def range_tensor(
    n: int,
    *,
    shape: Sequence[int] = (1,),
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """`n` tensors in the column "data", each filled with the number of its row."""
    if not isinstance(shape, Sequence):
        raise ValueError(f"shape must be a tuple, such as ({shape!r},).")
    sizes = tuple(whole_number(size, "Each size in shape") for size in shape)
    source = memory.RangeSource(whole_number(n, "n", least=0), sizes)
    return _lazy(source, requested_blocks(parallelism, override_num_blocks), concurrency)


def from_items(
    items: Sequence[Any], *, parallelism: int = -1, override_num_blocks: int | None = None
) -> MaterializedDataset:
    """One row for each item. A dict gives its columns; anything else is in the column "item"."""
    if isinstance(items, str | bytes | Mapping | pa.Table) or _is_frame(items):
        raise TypeError(f"from_items takes a list of rows, not a {type(items).__name__}.")
    count = requested_blocks(parallelism, override_num_blocks)
    block = batches.from_rows([i if isinstance(i, Mapping) else {"item": i} for i in items])
    return _stored([block], count or memory.block_count(block.nbytes, _submitter()))


def from_pandas(dfs: Any, override_num_blocks: int | None = None) -> MaterializedDataset:
    """The rows of a DataFrame, or of a list of them. An index is left out."""
    count = requested_blocks(-1, override_num_blocks)
    return _stored([_from_frame(frame) for frame in _listed(dfs)], count)


def from_numpy(ndarrays: NDArray[Any] | list[NDArray[Any]]) -> MaterializedDataset:
    """The rows of an array, or of a list of them, in the column "data"."""
    return _stored([_from_array(array) for array in _listed(ndarrays)])


def from_arrow(tables: Any, *, override_num_blocks: int | None = None) -> MaterializedDataset:
    """The rows of an Arrow table, or of the bytes of an Arrow stream, or of a list of either."""
    count = requested_blocks(-1, override_num_blocks)
    return _stored([_from_table(table) for table in _listed(tables)], count)


def from_blocks(blocks: Sequence[Any]) -> MaterializedDataset:
    """The rows of Arrow tables and DataFrames, each of which becomes a block."""
    return _stored([_from_frame(b) if _is_frame(b) else _from_table(b) for b in _listed(blocks)])


def from_pandas_refs(dfs: ObjectRef[Any] | list[ObjectRef[Any]]) -> Dataset:
    """As `from_pandas`, for refs. Tasks convert them when the dataset runs."""
    return _from_refs("FromPandas", dfs, _from_frame)


def from_numpy_refs(ndarrays: ObjectRef[Any] | list[ObjectRef[Any]]) -> Dataset:
    """As `from_numpy`, for refs. Tasks convert them when the dataset runs."""
    return _from_refs("FromNumpy", ndarrays, _from_array)


def from_arrow_refs(tables: ObjectRef[Any] | list[ObjectRef[Any]]) -> Dataset:
    """As `from_arrow`, for refs. Tasks read them when the dataset runs."""
    return _from_refs("FromArrow", tables, _from_table)


def from_torch(dataset: Any, local_read: bool = False) -> Dataset:
    """The items of a torch Dataset, in the column "item".

    One with a length is read by several tasks, and an IterableDataset by one. With `local_read`
    they run on this node, for a dataset whose files are only here.
    """
    torch_data = sys.modules.get("torch.utils.data")
    is_streamed = torch_data is not None and isinstance(dataset, torch_data.IterableDataset)
    source: Source
    if not is_streamed and hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        source = memory.IndexedSource("ReadTorch", dataset)
    elif isinstance(dataset, Iterable):
        source = memory.ObjectSource("ReadTorch", [dataset], memory.item_blocks)
    else:
        raise TypeError(
            f"from_torch needs a Dataset with __len__ and __getitem__, or with __iter__, and "
            f"{type(dataset).__name__} has neither."
        )
    request = Request()
    if local_read:
        request = Request(
            {"label_selector": {"ray.io/node-id": session.engine().identity().node_id}}
        )
    return Dataset(Read(source, request=request), DataContext.get_current().copy())


def from_huggingface(
    dataset: Any,
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """The rows of a Hugging Face Dataset, or of an IterableDataset, which one task streams.

    Images and audio come as they are stored, as dicts of "bytes" and "path".
    """
    count = requested_blocks(parallelism, override_num_blocks)
    datasets = sys.modules.get("datasets")
    if isinstance(dataset, Mapping):
        raise TypeError(f"from_huggingface takes one split. Choose one of {list(dataset)} first.")
    if datasets is None or not isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        raise TypeError(
            "from_huggingface takes a datasets.Dataset or a datasets.IterableDataset, not a "
            f"{type(dataset).__name__}."
        )
    if isinstance(dataset, datasets.IterableDataset):
        source = memory.ObjectSource("ReadHuggingFace", [dataset], _stream_huggingface)
        return _lazy(source, count, concurrency)
    if dataset.format["type"] == "custom":
        raise ValueError(
            "This dataset has a transform, which from_huggingface cannot apply. Pass "
            "dataset.with_format(None), and apply the transform with map_batches."
        )
    block = foreign.adopt_huggingface(dataset.with_format("arrow")[:])
    return _stored([block], count or memory.block_count(block.nbytes, _submitter()))


def _stream_huggingface(dataset: Any) -> Iterator[Block]:
    # Formatting it as Arrow would change what the functions of its own `map` calls are given.
    for batch in dataset.iter(batch_size=_STREAMED_ROWS):
        yield foreign.adopt_huggingface(batches.to_block(batch))


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def _from_frame(frame: Any) -> Block:
    if not _is_frame(frame):
        raise TypeError(f"Expected a pandas DataFrame, not a {type(frame).__name__}.")
    return batches.to_block(frame)


def _from_array(array: Any) -> Block:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"Expected a NumPy array, not a {type(array).__name__}.")
    return batches.to_block({"data": array})


def _from_table(table: Any) -> Block:
    if isinstance(table, bytes):
        return foreign.adopt(pa.ipc.open_stream(table).read_all())
    if not isinstance(table, pa.Table | pa.RecordBatch):
        raise TypeError(f"Expected an Arrow table, not a {type(table).__name__}.")
    return foreign.adopt(batches.to_block(table), keep=python_objects.TYPE)


def _from_refs(name: str, refs: Any, convert: Callable[[Any], Block]) -> Dataset:
    for ref in _listed(refs):
        if not isinstance(ref, ObjectRef):
            raise TypeError(f"Expected an ObjectRef or a list of them, not a {type(ref).__name__}.")
    return _lazy(memory.ObjectSource(name, list(_listed(refs)), lambda value: [convert(value)]))


def _submitter() -> Submitter:
    return Submitter(DataContext.get_current())


def _stored(blocks: list[Block], count: int | None = None) -> MaterializedDataset:
    """Put the blocks in this node's store, as `count` even ones or as they are."""
    submitter = _submitter()
    if count is not None and blocks:
        whole = concat(blocks)
        blocks = [whole[start:stop] for start, stop in memory.spans(whole.num_rows, count)]
    parts = (compact(part) for block in blocks for part in resize([block], submitter.block_bytes))
    pieces = [Piece(submitter.put(part), 0, *BlockInfo.of(part)) for part in parts]
    return MaterializedDataset(Stored(pieces), DataContext.get_current().copy())


def _lazy(source: Source, count: int | None = None, concurrency: int | None = None) -> Dataset:
    compute = TaskPoolStrategy(optional_number(concurrency, "concurrency"))
    return Dataset(Read(source, compute, num_blocks=count), DataContext.get_current().copy())
