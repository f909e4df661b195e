"""`ray` is Sunglint in an aliased program. The alias lasts, so each test has its own process."""

import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    """Run a program that must succeed, and return the lines that it printed."""

    def python(source, *arguments, launcher=()):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        command = [sys.executable, *launcher, "program.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return python


@pytest.fixture
def aliased(python):
    return lambda *arguments: python(*arguments, launcher=["-m", "sunglint", "run"])


def test_ray_and_its_submodules_are_the_same_objects_with_their_own_names(aliased):
    assert aliased("""
        import ray.util.queue, ray.exceptions, sunglint.util.queue
        from ray.util.queue import Queue

        print(ray is sunglint, ray.exceptions is sunglint.exceptions)
        print(Queue is sunglint.util.queue.Queue)
        print(ray.util.queue.__name__, ray.util.queue.__spec__.name)
    """) == ["True True", "True", "sunglint.util.queue sunglint.util.queue"]


def test_a_module_that_ray_nests_more_deeply_is_found_at_rays_path(aliased):
    assert aliased("""
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        import ray, sunglint.train.data_parallel_trainer as ours

        print(DataParallelTrainer is ours.DataParallelTrainer)
        print(ray.train.v2.api.data_parallel_trainer is ours, ray.train.__spec__.name)
    """) == ["True", "True sunglint.train"]


def test_datas_classes_are_found_in_the_modules_where_ray_defines_them(aliased):
    assert aliased("""
        from ray.data._internal.compute import ActorPoolStrategy
        from ray.data.datasource.partitioning import Partitioning
        from ray.data.exceptions import ExecutionTimeoutError
        from ray.data.preprocessors.scaler import StandardScaler
        from ray.data.checkpoint.interfaces import CheckpointConfig
        from ray.data.read_api import read_csv
        import ray

        print(Partitioning is ray.data.Partitioning, ray.data.__spec__.name)
    """) == ["True sunglint.data"]


@pytest.mark.parametrize("first", ["", "import sunglint.util", "import ray.util"])
def test_importing_a_module_does_not_replace_the_function_of_the_same_name(aliased, first):
    assert aliased(f"""
        {first}
        from ray.util.placement_group import placement_group
        import ray
        print(ray.util.placement_group is placement_group)
    """) == ["True"]


@pytest.mark.parametrize(
    ("statement", "missing"),
    [
        ("import ray.tune", "ray.tune"),
        ("from ray import tune", "ray.tune"),
        ("from ray.tune.schedulers import ASHAScheduler", "ray.tune"),
        ("import ray; ray.tune.Tuner", "ray.tune"),
        ("import importlib; importlib.import_module('ray.rllib')", "ray.rllib"),
        ("import ray._private.utils", "ray._private"),
        ("from ray.util import collective", "ray.util.collective"),
    ],
)
def test_a_part_that_sunglint_lacks_is_an_import_error_that_points_to_the_docs(
    aliased, statement, missing
):
    name, message = aliased(f"""
        try:
            {statement}
        except ImportError as error:
            print(error.name, error, sep="\\n")
    """)
    assert name == missing
    assert f"{missing}. docs/compatibility.md" in message


def test_libraries_that_probe_for_ray_get_answers_and_import_nothing(aliased):
    assert aliased("""
        import sys
        from importlib.util import find_spec
        import ray

        print([name for name in ("ray", "ray.data", "ray.tune", "raylib") if find_spec(name)])
        print("sunglint.data" in sys.modules, hasattr(ray, "no_such_name"))
    """) == ["['ray', 'ray.data']", "False False"]


def test_threads_that_import_at_once_all_get_the_real_module(aliased):
    assert aliased("""
        from concurrent.futures import ThreadPoolExecutor

        def load(_):
            from ray.util.queue import Queue
            return Queue.__module__

        with ThreadPoolExecutor(8) as pool:
            print(set(pool.map(load, range(8))))
    """) == ["{'sunglint.util.queue'}"]


def test_one_call_installs_it_and_a_second_changes_nothing(python):
    assert python("""
        import sys, sunglint

        own_folder = sys.path[0]
        print(hasattr(sunglint, "tune"))
        sunglint.alias_as_ray()
        before = sys.path.copy(), sys.meta_path.copy()
        sunglint.alias_as_ray()
        import ray
        print(ray is sunglint, (sys.path, sys.meta_path) == before, sys.path[0] == own_folder)
    """) == ["False", "True True True"]


def test_it_works_where_ray_is_not_installed(python):
    assert python("""
        import sys
        from importlib.util import find_spec
        import sunglint.util

        sys.path[:] = [folder for folder in sys.path if "-packages" not in folder]
        print(find_spec("ray"))
        sunglint.alias_as_ray()
        import ray.exceptions
        print(ray.exceptions.__name__)
    """) == ["None", "sunglint.exceptions"]


def test_it_is_refused_once_the_real_ray_is_imported(python):
    message, untouched = python("""
        import ray, sunglint

        try:
            sunglint.alias_as_ray()
        except RuntimeError as error:
            print(error)
        import ray.util
        print(ray.util.__name__)
    """)
    assert "The real Ray is already imported" in message
    assert untouched == "ray.util"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_and_grandchildren_of_multiprocessing_inherit_it(aliased, method):
    source = """
        import multiprocessing, sys
        from ray.exceptions import RayError

        def descend(depth):
            import ray.util
            print(depth, RayError.__module__, ray.util.__name__, flush=True)
            if depth < 2:
                context = multiprocessing.get_context(sys.argv[1])
                child = context.Process(target=descend, args=[depth + 1])
                child.start()
                child.join()
                sys.exit(child.exitcode)

        if __name__ == "__main__":
            descend(0)
    """
    assert aliased(source, method) == [f"{n} sunglint.exceptions sunglint.util" for n in range(3)]


def test_workers_have_it_in_the_programs_own_modules_too(aliased, tmp_path):
    (tmp_path / "beside.py").write_text(
        "import ray\n@ray.remote\nclass Probe:\n    def name(self):\n        return ray.__name__\n"
    )
    assert aliased("""
        import ray
        from beside import Probe

        @ray.remote
        def classes():
            from ray.exceptions import GetTimeoutError
            return GetTimeoutError

        ray.init(num_cpus=1)
        probe = Probe.remote()
        print(ray.get(classes.remote()) is ray.exceptions.GetTimeoutError)
        print(ray.get(probe.name.remote()))
    """) == ["True", "sunglint"]
