"""The base of all preprocessors: learn statistics from one dataset, and apply them to others."""

from __future__ import annotations

import base64
import copy
import enum
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from sunglint.core import pickling
from sunglint.data._blocks import batches
from sunglint.data.context import DataContext

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset

__all__ = ["Preprocessor", "PreprocessorNotFittedException"]

_Self = TypeVar("_Self", bound="Preprocessor")

_TRANSFORMS: dict[batches.Format, str] = {
    "pandas": "_transform_pandas",
    "numpy": "_transform_numpy",
    "pyarrow": "_transform_arrow",
}


class PreprocessorNotFittedException(RuntimeError):
    """A preprocessor was asked to transform before it was fitted."""


class Preprocessor:
    """To write one, define `_transform_pandas`, `_transform_numpy` or `_transform_arrow`.

    Also define `_fit(ds)`, which keeps what it learns in `stats_`; or set `_is_fittable = False`.
    """

    class FitStatus(str, enum.Enum):
        NOT_FITTABLE = "NOT_FITTABLE"
        NOT_FITTED = "NOT_FITTED"
        PARTIALLY_FITTED = "PARTIALLY_FITTED"
        FITTED = "FITTED"

    _is_fittable = True
    _fitted = False

    def __init__(self) -> None:
        self.stats_: dict[str, Any] = {}

    def fit_status(self) -> Preprocessor.FitStatus:
        """Setting `stats_` by hand counts as fitting."""
        if not self._is_fittable:
            return self.FitStatus.NOT_FITTABLE
        fitted = self._fitted or self.has_stats()
        return self.FitStatus.FITTED if fitted else self.FitStatus.NOT_FITTED

    def has_stats(self) -> bool:
        """Whether `stats_` holds anything."""
        return len(getattr(self, "stats_", ())) > 0

    def fit(self: _Self, ds: Dataset) -> _Self:
        """Run `ds` and learn from it, forgetting what was learned before."""
        status = self.fit_status()
        if status == self.FitStatus.NOT_FITTABLE:
            return self
        if status != self.FitStatus.NOT_FITTED:
            warnings.warn(
                f"This {type(self).__name__} was fitted before. fit() replaces what it learned.",
                stacklevel=2,
            )
        self._forget()
        self._fit(ds)
        self._fitted = True
        return self

    def fit_transform(
        self,
        ds: Dataset,
        *,
        transform_num_cpus: float | None = None,
        transform_memory: float | None = None,
        transform_batch_size: int | None = None,
        transform_concurrency: int | None = None,
    ) -> Dataset:
        """`fit` and then `transform`. Each runs `ds`, so materialize one that is costly."""
        return self.fit(ds).transform(
            ds,
            batch_size=transform_batch_size,
            num_cpus=transform_num_cpus,
            memory=transform_memory,
            concurrency=transform_concurrency,
        )

    def transform(
        self,
        ds: Dataset,
        *,
        batch_size: int | None = None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: int | None = None,
    ) -> Dataset:
        """A lazy dataset of the transformed rows. A later `fit` does not change it."""
        self._require_fit("transform")
        return self._transform(ds, batch_size, num_cpus, memory, concurrency)

    def transform_batch(self, data: Any) -> Any:
        """Transform a DataFrame, an Arrow table or a dict of arrays, in this process."""
        self._require_fit("transform_batch")
        return self._transform_batch(data)

    def get_input_columns(self) -> list[str]:
        """The columns that it reads, if it says."""
        return list(getattr(self, "columns", ()))

    def get_output_columns(self) -> list[str]:
        """The columns that it writes, if it says."""
        return list(getattr(self, "output_columns", ()))

    @classmethod
    def preferred_batch_format(cls) -> str:
        """Which to use where several transforms are defined: "pandas", "numpy" or "pyarrow"."""
        return "pandas"

    def serialize(self) -> str:
        """Text from which `deserialize` rebuilds this, such as for a checkpoint's metadata."""
        return base64.b64encode(pickling.dumps(self)).decode("ascii")

    @staticmethod
    def deserialize(serialized: str | bytes) -> Preprocessor:
        """It unpickles, which can run any code: pass it only text that you trust."""
        try:
            found = pickle.loads(base64.b64decode(serialized, validate=True))
        except (ValueError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"This is not what Preprocessor.serialize() gives: {error}") from None
        if not isinstance(found, Preprocessor):
            raise ValueError(f"This holds a {type(found).__name__}, not a Preprocessor.")
        return found

    def _fit(self, ds: Dataset) -> Preprocessor:
        raise NotImplementedError(
            f"{type(self).__name__} must define _fit(ds), or set _is_fittable = False."
        )

    def _forget(self) -> None:
        self.stats_, self._fitted = {}, False

    def _require_fit(self, call: str) -> None:
        if self.fit_status() in (self.FitStatus.NOT_FITTED, self.FitStatus.PARTIALLY_FITTED):
            raise PreprocessorNotFittedException(
                f"This {type(self).__name__} has not been fitted. Call fit(ds) before {call}(), "
                "or use fit_transform(ds)."
            )

    def _transform(
        self,
        ds: Dataset,
        batch_size: int | None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: int | None = None,
    ) -> Dataset:
        given = {
            "batch_size": batch_size,
            "num_cpus": num_cpus,
            "memory": memory,
            "concurrency": concurrency,
        }
        options = self._get_transform_config()
        options = options | {name: value for name, value in given.items() if value is not None}
        batch_format = self._format()
        fn = self._frozen(_TRANSFORMS[batch_format])
        return ds.map_batches(fn, batch_format=batch_format, **options)

    def _frozen(self, method: str) -> Callable[[Any], Any]:
        """The method, with today's statistics, under the name that its operator is to have."""
        bound = getattr(copy.copy(self), method)

        def call(batch: Any) -> Any:
            return bound(batch)

        call.__name__ = type(self).__name__
        return call

    def _get_transform_config(self) -> dict[str, Any]:
        """Arguments for `map_batches`."""
        return {}

    def _transform_batch(self, data: Any) -> Any:
        batch_format = self._format()
        if _format_of(data) != batch_format:
            arrow_dtypes = DataContext.get_current().enable_arrow_backed_pandas_conversion
            data = batches.to_batch(batches.to_block(data), batch_format, arrow_dtypes, True)
        return getattr(self, _TRANSFORMS[batch_format])(data)

    def _format(self) -> batches.Format:
        """That of the transform which the most derived class defines."""
        for cls in type(self).__mro__:
            if defined := [each for each, method in _TRANSFORMS.items() if method in vars(cls)]:
                wanted = self.preferred_batch_format()
                return next((each for each in defined if each == wanted), defined[0])
        raise NotImplementedError(
            f"{type(self).__name__} must define one of {', '.join(_TRANSFORMS.values())}."
        )


def _format_of(data: Any) -> batches.Format:
    if isinstance(data, pa.Table):
        return "pyarrow"
    if isinstance(data, Mapping):
        return "numpy"
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        return "pandas"
    raise ValueError(
        "transform_batch takes a pandas DataFrame, an Arrow table or a dict of arrays, not "
        f"{type(data).__name__}."
    )
