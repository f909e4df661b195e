"""Makes `ray` and its submodules the same module objects as Sunglint's.

Two finders do it: one ahead of Python's own, which answers `ray.x` with `sunglint.x`, and one
behind them, which explains what is missing. A forked child keeps both. A child that
`multiprocessing` starts afresh keeps only `sys.path`, so a folder there holds a `ray` that calls
`activate`.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

RAY_ENGINE_REFUSAL = (
    "The Ray engine needs the real `ray` package, so `ray` cannot also be an alias of Sunglint. "
    "Change the program's imports with `sunglint migrate PATH`, and run it with `python`."
)

# Packages of Ray's that programs reach as attributes, as in `ray.tune.Tuner`.
MISSING_PACKAGES = frozenset(
    {"air", "autoscaler", "dag", "experimental", "job_submission", "llm", "rllib", "tune"}
)

# Ray's module -> ours, where Ray's is nested more deeply. The first that matches is used.
MOVED_PACKAGES = {
    "ray.data._internal.compute": "sunglint.data",
    "ray.data._internal.savemode": "sunglint.data",
    "ray.data._internal": "sunglint.data",
    "ray.data.checkpoint.interfaces": "sunglint.data.checkpoint",
    "ray.data.datasource.datasource": "sunglint.data.datasource",
    "ray.data.datasource.file_based_datasource": "sunglint.data.datasource",
    "ray.data.datasource.partitioning": "sunglint.data.datasource",
    "ray.data.preprocessors.chain": "sunglint.data.preprocessors",
    "ray.data.preprocessors.concatenator": "sunglint.data.preprocessors",
    "ray.data.preprocessors.discretizer": "sunglint.data.preprocessors",
    "ray.data.preprocessors.encoder": "sunglint.data.preprocessors",
    "ray.data.preprocessors.hasher": "sunglint.data.preprocessors",
    "ray.data.preprocessors.imputer": "sunglint.data.preprocessors",
    "ray.data.preprocessors.normalizer": "sunglint.data.preprocessors",
    "ray.data.preprocessors.scaler": "sunglint.data.preprocessors",
    "ray.data.preprocessors.tokenizer": "sunglint.data.preprocessors",
    "ray.data.preprocessors.torch": "sunglint.data.preprocessors",
    "ray.data.preprocessors.transformer": "sunglint.data.preprocessors",
    "ray.data.preprocessors.vectorizer": "sunglint.data.preprocessors",
    "ray.data.read_api": "sunglint.data",
    "ray.serve._private.common": "sunglint.serve.config",
    "ray.serve._private": "sunglint.serve",
    "ray.train.v2._internal.execution.callback": "sunglint.train.callback",
    "ray.train.v2._internal.execution.context": "sunglint.train.callback",
    "ray.train.v2._internal.execution.controller.state": "sunglint.train.callback",
    "ray.train.v2._internal.execution.failure_handling": "sunglint.train.callback",
    "ray.train.v2._internal.execution.scaling_policy": "sunglint.train.callback",
    "ray.train.v2._internal.execution.training_report": "sunglint.train.callback",
    "ray.train.v2._internal.execution.worker_group": "sunglint.train.callback",
    "ray.train.v2.api.callback": "sunglint.train.callback",
    "ray.train.v2.api.config": "sunglint.train",
    "ray.train.v2.api.context": "sunglint.train",
    "ray.train.v2.api.data_parallel_trainer": "sunglint.train.data_parallel_trainer",
    "ray.train.v2.api.exceptions": "sunglint.train",
    "ray.train.v2.api.preemption": "sunglint.train",
    "ray.train.v2.api.report_config": "sunglint.train",
    "ray.train.v2.api.reported_checkpoint": "sunglint.train",
    "ray.train.v2.api.result": "sunglint.train",
    "ray.train.v2.api.train_fn_utils": "sunglint.train",
    "ray.train.v2.api.validation_config": "sunglint.train",
    "ray.train.v2.api": "sunglint.train",
    "ray.train.v2.torch.torch_trainer": "sunglint.train.torch",
    "ray.train.v2.torch": "sunglint.train.torch",
    "ray.train.v2.lightgbm.lightgbm_trainer": "sunglint.train.lightgbm",
    "ray.train.v2.lightgbm": "sunglint.train.lightgbm",
    "ray.train.v2.xgboost.config": "sunglint.train.xgboost",
    "ray.train.v2.xgboost.xgboost_trainer": "sunglint.train.xgboost",
    "ray.train.v2.xgboost": "sunglint.train.xgboost",
    "ray.train.lightgbm.config": "sunglint.train.lightgbm",
    "ray.train.lightgbm.v2": "sunglint.train.lightgbm",
    "ray.train.xgboost.config": "sunglint.train.xgboost",
    "ray.train.xgboost.v2": "sunglint.train.xgboost",
}

_FOLDER_FOR_CHILDREN = os.path.join(os.path.dirname(__file__), "alias_path")


def install() -> None:
    """Make `import ray` give Sunglint: here, in workers, and in `multiprocessing` children.

    Call it before anything imports Ray. Calling it again does nothing.
    """
    from sunglint.core import session  # Here, so that any module of core may import this one.

    # With a session open, or some `ray` imported, the variables no longer decide.
    undecided = session.current is None and sys.modules.get("ray") is None
    if undecided and session.choose_engine(None, None) == "ray":
        setting = "SUNGLINT_ENGINE" if os.environ.get("SUNGLINT_ENGINE") else "RAY_ADDRESS"
        raise RuntimeError(
            f"{RAY_ENGINE_REFUSAL} To run on the embedded engine instead, unset {setting}."
        )
    activate()


def is_installed() -> bool:
    return sys.modules.get("ray") is sys.modules["sunglint"]


def activate() -> None:
    """Put the alias in place, whichever engine the environment names."""
    if sys.modules.get("ray") is not None and not is_installed():
        raise RuntimeError(
            "The real Ray is already imported, so `ray` cannot become an alias of Sunglint. "
            "Restart Python (in a notebook, the kernel), and call sunglint.alias_as_ray() "
            "before anything imports ray."
        )
    if _ALIAS_FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _ALIAS_FINDER)
        sys.meta_path.append(_MissingFinder())
    if _FOLDER_FOR_CHILDREN not in sys.path:
        sys.path.insert(1, _FOLDER_FOR_CHILDREN)  # Programs expect their own folder to be first.
    _register("ray", sys.modules["sunglint"])


def sunglint_name(ray_name: str) -> str:
    """The module that stands in for one of Ray's: "ray.data" gives "sunglint.data"."""
    for theirs, ours in MOVED_PACKAGES.items():
        if f"{ray_name}.".startswith(f"{theirs}."):
            return ours + ray_name.removeprefix(theirs)
    return "sunglint" + ray_name.removeprefix("ray")


def refuse_missing_package(attribute: str) -> None:
    """Under the alias, make `ray.tune` fail as `import ray.tune` does."""
    if attribute in MISSING_PACKAGES and is_installed():
        raise _missing(f"ray.{attribute}")


class _AliasFinder:
    """Finds and loads `ray.x` wherever there is a `sunglint.x`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "ray":
            return None
        ours = sunglint_name(name)
        if ours not in sys.modules and importlib.util.find_spec(ours) is None:
            return None
        # Inheriting from importlib.abc.Loader would cost every program several milliseconds.
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = importlib.import_module(sunglint_name(spec.name))
        spec.loader_state = module.__spec__  # The import system is about to overwrite it.
        return module

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        alias, module.__spec__ = module.__spec__.name, module.__spec__.loader_state
        _register(alias, module)


class _MissingFinder:
    """Says where to look when every other finder has failed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> None:
        package, dot, rest = name.partition(".")
        # `from ray.util import x` looks for "sunglint.util.x", so both spellings arrive here.
        if dot and package in ("ray", "sunglint") and _asked_by_an_import():
            raise _missing(f"ray.{rest}")


_ALIAS_FINDER = _AliasFinder()


def _register(alias: str, module: ModuleType) -> None:
    sys.modules[alias] = module
    # Importing a submodule sets it on its parent, unless it is in `sys.modules` already. That
    # would replace the function `ray.util.placement_group` with the module of the same name.
    for attribute, value in list(vars(module).items()):
        hidden = sys.modules.get(f"{module.__name__}.{attribute}")
        if hidden is not None and hidden is not value:
            _register(f"{alias}.{attribute}", hidden)


def _asked_by_an_import() -> bool:
    # Libraries probe with `importlib.util.find_spec("ray.tune")`, and expect None, not an error.
    # A finder is told nothing that sets the two apart, so this looks at who called.
    return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


def _missing(name: str) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"Sunglint, which stands in for Ray here, does not provide {name}. "
        "docs/compatibility.md lists the parts of Ray that it does provide.",
        name=name,
    )
