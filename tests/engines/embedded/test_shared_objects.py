"""Large values are shared without copies, freed when unused, and spilled when too many."""

import gc
import os
import signal
import sys

import numpy as np
import psutil
import pyarrow as pa
import pytest

import sunglint as ray
from sunglint.exceptions import WorkerCrashedError

MB = 1_000_000
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm and /proc")


def block(value, megabytes=8):
    return np.full(megabytes * MB, value, dtype=np.uint8)


@pytest.fixture
def in_the_store():
    """Whether an address lies in a mapping of one of the session's files."""

    def in_the_store(address):
        name = ray.get_runtime_context().get_session_name()
        with open("/proc/self/maps") as maps:
            for line in maps:
                first, last = (int(end, 16) for end in line.split()[0].split("-"))
                if first <= address < last:
                    return name in line
        return False

    return in_the_store


@pytest.fixture
def usage(shared_memory, bytes_under):
    """The bytes that the session has in shared memory, and on disk."""

    def usage():
        context = ray.get_runtime_context()
        folders = shared_memory(context.get_session_name()), context.get_temp_dir()
        return tuple(map(bytes_under, folders))

    return usage


@linux_only
def test_numpy_arrays_are_read_only_aligned_views_everywhere(session, in_the_store):
    def describe(value):
        array = value["nested"][0]
        return in_the_store(array.ctypes.data), array.flags.writeable, array.ctypes.data % 64

    value = {"nested": [block(1)]}
    ref, remote = ray.put(value), ray.remote(describe)
    returned = ray.remote(lambda: {"nested": [np.ones(MB)]}).remote()
    found = [describe(ray.get(ref)), describe(ray.get(returned))]
    found += ray.get([remote.remote(each) for each in (ref, returned, value)])
    assert found == [(True, False, 0)] * 5
    with pytest.raises(ValueError, match="WRITEABLE"):
        ray.get(ref)["nested"][0].flags.writeable = True


@linux_only
def test_an_arrow_table_is_a_read_only_view(session, in_the_store):
    table = pa.table({"n": np.arange(MB), "s": pa.repeat("text", MB)})
    back = ray.get(ray.put(table))
    assert back.equals(table)
    for column in back.columns:
        data = column.chunk(0).buffers()[-1]
        assert (in_the_store(data.address), data.is_mutable) == (True, False)


@linux_only
def test_a_slice_of_an_arrow_table_does_not_store_the_whole_table(session, usage):
    table = pa.table({"n": np.arange(4 * MB)})
    ref = ray.put(table.slice(5, 10))
    assert ray.get(ref)["n"].to_pylist() == list(range(5, 15))
    assert sum(usage()) < 8 * MB


@linux_only
def test_tensors_are_views_whose_writes_never_reach_the_store(session, in_the_store):
    torch = pytest.importorskip("torch")
    ref = ray.put({"weights": torch.ones(2 * MB)})
    first = ray.get(ref)["weights"]
    assert in_the_store(first.data_ptr())
    first.add_(1)
    assert first.sum() == 4 * MB
    assert ray.get(ref)["weights"].sum() == 2 * MB

    for tensor in (
        torch.arange(MB).reshape(1000, 1000).T,
        torch.arange(MB)[10::3],
        torch.ones(MB, dtype=torch.bfloat16),
        torch.ones(MB, dtype=torch.complex64).mul(1j).conj(),
        torch.ones(MB, requires_grad=True),
        torch.nn.Parameter(torch.ones(MB)),
        torch.eye(500).to_sparse(),
        torch.empty(0, 3),
        torch.tensor(1.5),
    ):
        back = ray.get(ray.put(tensor))
        torch.testing.assert_close(back, tensor)
        assert (type(back), back.requires_grad) == (type(tensor), tensor.requires_grad)


@linux_only
@pytest.mark.parametrize("maker", ["put", "task", "actor", "generator", "argument", "nested"])
def test_values_that_are_dropped_make_room_for_new_ones(start, usage, maker):
    start(object_store_memory=400 * MB)

    @ray.remote
    class Actor:
        def make(self):
            return np.ones(MB)

    @ray.remote
    def stream():
        yield np.ones(MB)
        yield np.ones(MB // 4)

    actor, task = Actor.remote(), ray.remote(lambda *_: np.ones(MB))
    make = {
        "put": lambda: ray.put(np.ones(MB)),
        "task": task.remote,
        "actor": actor.make.remote,
        "generator": lambda: next(stream.remote()),
        "argument": lambda: task.remote(np.ones(MB)),
        "nested": lambda: ray.get(ray.remote(lambda: [ray.put(np.ones(MB))]).remote())[0],
    }[maker]
    for _ in range(40):
        assert ray.get(make())[-1] == 1
    assert sum(usage()) < 160 * MB  # Half of what was made.


@linux_only
def test_a_value_is_freed_only_with_its_last_view(start, usage, eventually):
    start(object_store_memory=20 * MB)
    refs = [ray.put(block(i)) for i in range(12)]
    views = [ray.get(ref)[-10:] for ref in refs]
    del refs
    for _ in range(12):
        ray.put(block(255))
    assert [view[0] for view in views] == list(range(12))
    assert sum(usage()) >= 96 * MB
    del views
    eventually(lambda: sum(usage()) < 30 * MB)


def test_a_view_that_an_actor_keeps_is_never_overwritten(session):
    @ray.remote
    class Keeper:
        def keep(self, by_ref, by_value):
            self.arrays = by_ref, by_value

        def read(self):
            return [int(array.max()) for array in self.arrays]

    keeper = Keeper.remote()
    ray.get(keeper.keep.remote(ray.put(block(1)), block(2)))
    for _ in range(10):
        ray.get(ray.put(block(255)))
        ray.get(ray.remote(lambda: np.full(8 * MB, 255, dtype=np.uint8)).remote())
    assert ray.get(keeper.read.remote()) == [1, 2]


@linux_only
def test_what_a_dead_worker_held_is_freed(start, usage, eventually):
    start(object_store_memory=20 * MB)

    @ray.remote(max_retries=0)
    def hoard_and_die(borrowed):
        views = ray.get(borrowed + [ray.put(np.ones(MB)) for _ in range(6)])
        os.kill(os.getpid(), signal.SIGKILL)
        return views

    with pytest.raises(WorkerCrashedError):
        ray.get(hoard_and_die.remote([ray.put(block(1)) for _ in range(6)]))
    gc.collect()
    eventually(lambda: sum(usage()) < 30 * MB)


@linux_only
def test_values_past_the_budget_spill_to_disk_and_read_back(start, usage):
    start(object_store_memory=30 * MB)
    make = ray.remote(lambda i: np.full(8 * MB, i, dtype=np.uint8))
    refs = [ray.put(block(i)) if i % 2 else make.remote(i) for i in range(10)]
    refs.append(ray.put(block(10, megabytes=40)))
    extremes = ray.remote(lambda array: (int(array.min()), int(array.max())))
    assert ray.get([extremes.remote(ref) for ref in refs]) == [(i, i) for i in range(11)]
    in_memory, on_disk = usage()
    assert 0 < in_memory <= 31 * MB
    assert on_disk >= 89 * MB
    assert ray.cluster_resources()["object_store_memory"] == 30 * MB


def test_a_task_can_have_its_results_spill_sooner(start, usage):
    start()

    @ray.remote(_spill_above=20 * MB)
    def make():
        yield from (np.full(8 * MB, i, dtype=np.uint8) for i in range(5))

    refs = list(make.remote())
    assert [int(array.max()) for array in ray.get(refs)] == list(range(5))
    assert [size // MB for size in usage()] == [16, 24]


def test_an_array_stays_valid_after_shutdown(start):
    start()
    array = ray.get(ray.put(block(9)))
    ray.shutdown()
    start()
    ray.get(ray.put(block(1)))
    assert (array.min(), array.max()) == (9, 9)


def test_many_live_views_need_no_descriptor_each(run):
    lines = run("""
        import resource
        import numpy as np
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        ray.init(num_cpus=1)
        views = [ray.get(ray.put(np.full(30_000, i))) for i in range(300)]
        print(all(view[0] == i for i, view in enumerate(views)))
    """)
    assert lines == ["True"]


def test_small_results_that_are_dropped_leave_memory_flat(session):
    def run_batches(count):
        for _ in range(count):
            ray.get([small.remote(ray.put(0)) for _ in range(500)])
        ray.nodes()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {process: process.memory_info().rss for process in processes}

    small = ray.remote(lambda _: os.urandom(20_000))
    before, after = run_batches(4), run_batches(12)
    growth = sum(after[process] - before[process] for process in before.keys() & after.keys())
    assert growth < 60 * MB  # Half of what was made.


@pytest.mark.parametrize("options", ["size=1m", "size=1m,ro"])
def test_a_tiny_or_read_only_dev_shm_only_makes_it_slower(run, in_mount_namespace, options):
    mount = f"mount -t tmpfs -o {options} tmpfs /dev/shm"
    lines = run(
        """
        import numpy as np
        ray.init(num_cpus=2, object_store_memory=500_000_000)
        double = ray.remote(lambda array: array * 2)
        refs = [double.remote(ray.put(np.ones(size))) for size in (50_000, 50_000, 2_000_000)]
        print([int(array.sum()) for array in ray.get(refs)])
        """,
        prefix=in_mount_namespace(mount),
    )
    assert lines == ["[100000, 100000, 4000000]"]


def test_a_value_that_fits_nowhere_is_an_error_and_not_a_crash(run, in_mount_namespace, tmp_path):
    (tmp_path / "small").mkdir()
    mount = "for d in /dev/shm small; do mount -t tmpfs -o size=2m tmpfs $d; done"
    lines = run(
        """
        ray.init(num_cpus=1, _temp_dir="small")
        for make in (ray.put, lambda _: ray.get(ray.remote(lambda: bytes(9_000_000)).remote())):
            try:
                make(bytes(9_000_000))
            except (ray.exceptions.OutOfDiskError, ray.exceptions.ObjectStoreFullError):
                print("refused")
        print(len(ray.get(ray.put(bytes(500_000)))))
        """,
        prefix=in_mount_namespace(mount),
    )
    assert lines == ["refused", "refused", "500000"]
