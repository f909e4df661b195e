"""Each of the campaign's checks passes when its promise is kept, and fails when it is broken."""

import mmap
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sunglint
from sunglint.core import session as core_session
from sunglint.history.events import LibraryEvent
from sunglint.util import placement_group, remove_placement_group
from tests.faults import campaign, family, leftovers, loading, notes, records, serving, training
from tests.faults.log import FaultLog
from tests.faults.programs import Runner
from tests.faults.promises import Broken

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux")


@pytest.fixture
def log(tmp_path):
    return FaultLog(tmp_path / "faults.log")


def test_a_seed_fixes_the_faults_and_each_pack_has_every_kind():
    def kinds(count, seed):
        return [kind for burst in campaign.plan("abcdefg", count, seed) for kind in burst]

    assert kinds(20, seed=1) == kinds(20, seed=1) != kinds(20, seed=2)
    assert sorted(kinds(0, seed=1)) == sorted(kinds(20, seed=1)[7:14]) == list("abcdefg")


@pytest.mark.parametrize(
    ("file", "ids", "values", "message"),
    [
        ("1.parquet", [3], [3], "lost 1 rows and repeated 0"),
        ("1.parquet", [2, 3, 1], [2, 3, 1], "lost 0 rows and repeated 1"),
        ("1.parquet", [2, 3], [3, 2], "wrong values"),
        ("_staging/1.parquet", [2, 3], [2, 3], "left .*_staging"),
    ],
)
def test_a_write_that_is_wrong_is_caught(tmp_path, file, ids, values, message):
    (tmp_path / "_staging").mkdir()
    pq.write_table(pa.table({"id": [0, 1], "value": [0, 1]}), tmp_path / "0.parquet")
    loading.check_output(tmp_path, 2, lambda ids: ids)
    pq.write_table(pa.table({"id": ids, "value": values}), tmp_path / file)
    with pytest.raises(Broken, match=message):
        loading.check_output(tmp_path, 4, lambda ids: ids)


def test_a_lost_checkpoint_and_a_wrong_epoch_are_caught():
    ledger, half = training.Ledger(), training.ROWS // 2
    first, second = list(range(half)), list(range(half, training.ROWS))
    for rank, rows in enumerate([first, second]):
        ledger.hear({"kind": "epoch", "epoch": 0, "rank": rank, "rows": rows})
    ledger.hear({"kind": "reported", "step": 5})
    ledger.hear({"kind": "resumed", "step": 5})
    ledger.check_end(5)
    with pytest.raises(Broken, match="Step 5 was reported, and the checkpoint is of 4"):
        ledger.hear({"kind": "resumed", "step": 4})
    with pytest.raises(Broken, match="other rows after a restart"):
        ledger.hear({"kind": "epoch", "epoch": 0, "rank": 0, "rows": second})
    with pytest.raises(Broken, match=f"Epoch 1 lost {training.ROWS} rows"):
        ledger.check_end(2 * training.STEPS_IN_AN_EPOCH)
    ledger.hear({"kind": "epoch", "epoch": 1, "rank": 0, "rows": first})
    with pytest.raises(Broken, match=f"Epoch 1 lost {half} rows and repeated {half}"):
        ledger.hear({"kind": "epoch", "epoch": 1, "rank": 1, "rows": first})


def test_a_wrong_answer_a_second_run_and_an_error_with_no_cause_are_caught(log):
    tally, died = serving.Tally(log), serving.Failure("500", serving.END_A_REPLICA)
    before = time.monotonic()
    with log.during("kill replica", 1):
        pass
    after = time.monotonic()
    tally.hear({"kind": "served", "number": 1})
    assert (tally.check(1, -1, before, 0), tally.check(2, died, before, 0)) == (True, False)
    with pytest.raises(Broken, match="ran twice"):
        tally.hear({"kind": "served", "number": 1})
    with pytest.raises(Broken, match="got the answer -1"):
        tally.check(3, -1, before, 0)
    for failure, sent in (died, after), (serving.Failure("reset", serving.END_AN_INGRESS), before):
        with pytest.raises(Broken, match="no fault allows that"):
            tally.check(4, failure, sent, 0)


def test_a_workload_that_stands_still_is_caught():
    answers = iter(range(10**6))
    scene = SimpleNamespace(catch_up=lambda: None)
    busy = SimpleNamespace(progress=lambda: {"no answer": (next(answers), 2)})
    stuck = SimpleNamespace(progress=lambda: {"no write": (7, 1)})
    campaign.wait_for_progress(scene, [busy])
    with pytest.raises(Broken, match="no write"):
        campaign.wait_for_progress(scene, [busy, stuck], patience_s=0)


def test_only_a_living_descendant_can_be_a_victim_and_one_that_is_left_is_caught():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        born = psutil.Process(child.pid).create_time()
        assert family.member(child.pid, born).pid == child.pid
        assert family.member(child.pid, born - 1) is None
        assert family.member(os.getppid()) is family.member(os.getpid()) is None
        assert f"{child.pid} (cat" in leftovers.processes()
    assert family.member(child.pid) is None


def test_a_descriptor_a_file_and_a_mapping_that_are_left_are_caught(tmp_path):
    descriptors, segment = leftovers.Descriptors([psutil.Process()]), tmp_path / "ours-1234"
    segment.write_bytes(b"x")
    assert "ours-1234" in leftovers.session_files("1234", tmp_path)
    with segment.open("r+b") as file, mmap.mmap(file.fileno(), 0):
        segment.unlink()
        assert "ours-1234" in leftovers.session_files("ours-1234", tmp_path)
        assert "ours-1234" in descriptors.leaked()
    assert not descriptors.leaked()
    assert not leftovers.session_files("ours-1234", tmp_path)


def test_what_a_session_still_holds_is_caught(session, eventually):
    def problems():
        checks = records.open_records, leftovers.held_cpus, leftovers.held_objects
        return "\n".join(filter(None, (check() for check in checks)))

    def tell(sequence, state):
        events = [LibraryEvent(kind, kind, sequence, 1.0, {"state": state(kind)}) for kind in ends]
        core_session.engine().record(events)

    ends = {kind: min(states) for kind, states in records.ENDS.items()}
    actor = sunglint.remote(type("Idle", (), {})).remote()
    task = sunglint.remote(lambda: time.sleep(600)).remote()
    group, large = placement_group([{"CPU": 1}]), sunglint.put(bytes(2**20))
    tell(0, lambda kind: "RUNNING")
    signs = ["Idle", "<lambda>", "PlacementGroupState", *ends, "CPUs are free", "large objects"]
    eventually(lambda: all(map(problems().__contains__, signs)))
    sunglint.kill(actor)
    sunglint.cancel(task, force=True)
    remove_placement_group(group)
    del large
    tell(1, ends.get)
    eventually(lambda: not problems())


def test_a_job_that_fails_or_dies_with_no_cause_is_caught(start, log, tmp_path, monkeypatch):
    def run_out_of_space_once():
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("No space")
        return "done"

    monkeypatch.setenv(notes.VARIABLE, str(tmp_path / "notes"))
    monkeypatch.syspath_prepend(campaign.ROOT)
    start()
    runner = Runner("job", log, sunglint.nodes()[0]["NodeID"], {"No space": {"fill disk"}})
    with log.during("fill disk", ""):
        assert runner.finish(run_out_of_space_once) == "done"
        with pytest.raises(Broken, match="no fault allows that"):
            runner.finish(int, "x")
    (tmp_path / "failed").unlink()
    with pytest.raises(Broken, match="no fault allows that"):
        runner.finish(run_out_of_space_once)
    with pytest.raises(Broken, match="Nothing killed the job"):
        runner.finish(os._exit, 1)
