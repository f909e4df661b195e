"""The preprocessor that applies others in turn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard

from sunglint.data.preprocessor import Preprocessor
from sunglint.data.preprocessors._base import ColumnPreprocessor, fit_together

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class Chain(Preprocessor):
    """Each is fitted on the output of those before it.

    Ready-made neighbours that do not touch each other's columns are fitted in the same pass.
    """

    def __init__(self, *preprocessors: Preprocessor) -> None:
        super().__init__()
        for each in preprocessors:
            if not isinstance(each, Preprocessor):
                raise TypeError(f"Chain takes each preprocessor as an argument, not {each!r}.")
        self.preprocessors = preprocessors

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self.preprocessors))})"

    def fit_status(self) -> Preprocessor.FitStatus:
        """PARTIALLY_FITTED if only some of its preprocessors have been fitted."""
        found = {each.fit_status() for each in self.preprocessors} - {self.FitStatus.NOT_FITTABLE}
        if len(found) > 1:
            return self.FitStatus.PARTIALLY_FITTED
        return found.pop() if found else self.FitStatus.NOT_FITTABLE

    def get_input_columns(self) -> list[str]:
        """The columns that are read before any of its preprocessors writes them."""
        read: list[str] = []
        written: set[str] = set()
        for each in self.preprocessors:
            read += [name for name in each.get_input_columns() if name not in written]
            written.update(each.get_output_columns())
        return list(dict.fromkeys(read))

    def get_output_columns(self) -> list[str]:
        """The columns that any of its preprocessors writes."""
        return list(dict.fromkeys(n for p in self.preprocessors for n in p.get_output_columns()))

    def _forget(self) -> None:
        for each in self.preprocessors:
            each._forget()

    def _fit(self, ds: Dataset) -> Preprocessor:
        for stage in self._stages():
            if _is_ready_made(stage[0]):
                fit_together([p for p in stage if _is_ready_made(p) and p._is_fittable], ds)
            else:
                stage[0].fit(ds)
            for each in stage:
                ds = each.transform(ds)
        return self

    def _stages(self) -> list[list[Preprocessor]]:
        stages: list[list[Preprocessor]] = []
        for each in self.preprocessors:
            if stages and all(_independent(earlier, each) for earlier in stages[-1]):
                stages[-1].append(each)
            else:
                stages.append([each])
        return stages

    def _transform(
        self,
        ds: Dataset,
        batch_size: int | None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: int | None = None,
    ) -> Dataset:
        for each in self.preprocessors:
            ds = each.transform(
                ds, batch_size=batch_size, num_cpus=num_cpus, memory=memory, concurrency=concurrency
            )
        return ds

    def _transform_batch(self, data: Any) -> Any:
        for each in self.preprocessors:
            data = each.transform_batch(data)
        return data


def _is_ready_made(preprocessor: Preprocessor) -> TypeGuard[ColumnPreprocessor]:
    """A user's subclass may fit in its own way, or touch columns that it does not name."""
    ours = type(preprocessor).__module__.startswith(f"{__package__}.")
    return ours and isinstance(preprocessor, ColumnPreprocessor)


def _independent(earlier: Preprocessor, later: Preprocessor) -> bool:
    if not (_is_ready_made(earlier) and _is_ready_made(later)):
        return False
    return not later._is_fittable or set(later.columns).isdisjoint(earlier.output_columns)
