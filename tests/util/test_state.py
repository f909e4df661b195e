"""The state API, against real sessions."""

import datetime
import os
import pickle
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import sunglint
from sunglint.util import state
from sunglint.util.state.exception import RayStateApiException, ServerUnavailable


@sunglint.remote(max_retries=0)
def work(number, failing=()):
    if number in failing:
        raise ValueError(f"number {number}")


@sunglint.remote
class Talker:
    def say(self, text):
        print(text)
        print(text.upper(), file=sys.stderr)
        return os.getpid()


@pytest.fixture
def name():
    return f"task-{uuid.uuid4().hex}"


def finish(refs):
    sunglint.wait(refs, num_returns=len(refs), timeout=100)
    return refs


def counts(name, **arguments):
    return state.summarize_tasks(**arguments)["cluster"]["summary"][name]["state_counts"]


def writer_of(session_name):
    [path] = [each["path"] for each in state.list_sessions() if each["name"] == session_name]
    lock = os.path.realpath(os.path.join(path, "writer.lock"))
    for process in psutil.Process().children(recursive=True):
        if process.status() != "zombie" and lock in [each.path for each in process.open_files()]:
            return process
    pytest.fail("the session has no writer")


def session_name():
    return sunglint.core.session.engine().session.name


def test_an_answer_holds_all_that_has_happened(shared_session, name):
    began = datetime.datetime.now()
    refs = finish([work.options(name=name).remote(number, [3]) for number in range(10)])
    assert counts(name) == {"FINISHED": 9, "FAILED": 1}

    named = ("name", "=", name)
    [failed] = state.list_tasks(filters=[named, ("state", "=", "FAILED")], since=began)
    assert failed.task_id == failed["task_id"] == refs[3].task_id().hex()
    assert (failed.error_type, failed.error_message) == ("TASK_EXECUTION_EXCEPTION", None)
    assert failed.job_id == sunglint.get_runtime_context().get_job_id()
    assert state.get_worker(failed.worker_id).pid == failed.worker_pid
    assert state.get_node(failed.node_id).state == "ALIVE"
    assert state.get_job(failed.job_id).status == "RUNNING"

    detailed = state.get_task(refs[3])
    assert "ValueError: number 3" in detailed.error_message
    assert detailed.required_resources == {"CPU": 1}
    assert [event["state"] for event in detailed.events][-2:] == ["RUNNING", "FAILED"]
    assert detailed.asdict().keys() == failed.asdict().keys()
    assert pickle.loads(pickle.dumps(detailed)) == detailed != failed
    assert state.get_task("ff") is None

    first = state.list_tasks(filters=[named], limit=6)
    rest = state.list_tasks(filters=[named], offset=first.next_offset)
    assert (len(first), rest.next_offset) == (6, None)
    assert {task.task_id for task in first + rest} == {ref.task_id().hex() for ref in refs}
    assert sum(event["name"] == name for event in sunglint.timeline()) == 10


def test_a_retried_task_is_a_list_of_attempts_and_a_child_names_its_parent(
    shared_session, tmp_path, name
):
    @sunglint.remote(max_retries=1, retry_exceptions=True)
    def flaky(marker):
        if not marker.exists():
            marker.touch()
            raise OSError("the first time")
        sunglint.get(work.options(name=name).remote(0))

    sunglint.get(ref := flaky.remote(tmp_path / "tried"))
    attempts = state.get_task(ref)
    assert [(each.attempt_number, each.state) for each in attempts] == [
        (0, "FAILED"),
        (1, "FINISHED"),
    ]
    [child] = state.list_tasks(filters=[("parent_task_id", "=", ref.task_id().hex())])
    assert child.name == name


def test_an_actor_has_a_state_and_a_log(shared_session, name, eventually):
    talker = Talker.options(name=name).remote()
    pid = sunglint.get(talker.say.remote("hello"))
    [actor] = state.list_actors(filters=[("name", "=", name)])
    assert (actor.class_name, actor.state, actor.pid) == ("Talker", "ALIVE", pid)
    eventually(lambda: "HELLO\n" in "".join(state.get_log(actor_id=actor.actor_id, suffix="err")))
    eventually(lambda: list(state.get_log(pid=pid, tail=1, encoding=None)) == [b"hello\n"])
    sunglint.kill(talker)
    eventually(lambda: state.get_actor(actor.actor_id).state == "DEAD")
    assert state.summarize_actors()["cluster"]["summary"]["Talker"]["state_counts"]["DEAD"] >= 1


def test_a_placement_group_is_listed(shared_session, name):
    group = sunglint.util.placement_group([{"CPU": 1}], name=name)
    sunglint.get(group.ready())
    row = state.get_placement_group(group.id.hex())
    sunglint.util.remove_placement_group(group)
    assert (row.name, row.state) == (name, "CREATED")
    assert [bundle["unit_resources"] for bundle in row.bundles] == [{"CPU": 1}]


def test_thirty_thousand_tasks_are_counted_exactly_also_afterwards(session):
    finish([work.remote(number, (7, 15_000, 29_999)) for number in range(30_000)])
    assert counts("work") == {"FINISHED": 29_997, "FAILED": 3}
    assert len(state.list_tasks(limit=None)) == 30_000
    past = session_name()
    sunglint.shutdown()
    program = f"""
from sunglint.util import state
print(state.summarize_tasks(session={past!r})["cluster"]["summary"]["work"]["state_counts"])
raised = [("error_type", "=", "TASK_EXECUTION_EXCEPTION")]
print(len(state.list_tasks(session={past!r}, filters=raised)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "{'FAILED': 3, 'FINISHED': 29997}\n3\n"


def test_pending_work_says_why_and_a_clean_end_is_not_a_crash(start, eventually):
    start(num_cpus=1)
    sleeper = sunglint.remote(lambda: time.sleep(600)).remote()
    eventually(lambda: state.get_task(sleeper).state == "RUNNING")
    waiting = work.remote(0)
    assert "CPU" in eventually(lambda: state.get_task(waiting).pending_reason)
    past = session_name()
    sunglint.shutdown()
    tasks = state.list_tasks(session=past)
    assert [task.state for task in tasks] == ["FAILED", "FAILED"]
    assert not {task.error_type for task in tasks} & {"WORKER_DIED", "NODE_DIED"}
    assert [job.status for job in state.list_jobs(session=past)] == ["SUCCEEDED"]


def test_a_task_s_log_is_its_own(session):
    speak = sunglint.remote(lambda text: print(text))
    refs = finish([speak.remote(f"line {number}") for number in range(6)])
    logs = ["".join(state.get_log(task_id=ref.task_id().hex())) for ref in refs]
    assert logs == [f"line {number}\n" for number in range(6)]


def test_a_log_may_be_read_by_one_thread_after_another(session):
    ref = sunglint.remote(lambda: print("hello")).remote()
    sunglint.get(ref)
    lines = state.get_log(task_id=ref.task_id().hex())
    first = next(lines)
    with ThreadPoolExecutor(1) as pool:
        assert first + pool.submit("".join, lines).result() == "hello\n"


def test_dropped_rows_are_never_passed_over_in_silence(start, monkeypatch):
    monkeypatch.setenv("SUNGLINT_HISTORY_MAX_ATTEMPTS", "50")
    start()
    finish([work.remote(number, [0]) for number in range(200)])
    assert counts("work") == {"FINISHED": 199, "FAILED": 1}
    with pytest.raises(RayStateApiException, match="raise_on_missing_output=False"):
        state.list_tasks()
    with pytest.warns(UserWarning, match="no longer kept"):
        kept = state.list_tasks(raise_on_missing_output=False)
    assert len(kept) + kept.dropped == 200
    assert len(state.list_tasks(filters=[("state", "=", "FAILED")])) == 1


def test_with_the_writer_frozen_the_program_runs_and_a_query_says_it_is_stale(session):
    finish([work.remote(0)])
    assert counts("work") == {"FINISHED": 1}
    writer = writer_of(session_name())
    writer.send_signal(signal.SIGSTOP)
    try:
        sunglint.get([work.remote(number) for number in range(1000)])
        with pytest.warns(UserWarning, match="did not catch up"):
            assert counts("work", timeout=0.5) == {"FINISHED": 1}
        status = [sys.executable, "-m", "sunglint", "status", "--session", session_name()]
        assert "CPU" in subprocess.check_output(status, text=True)
    finally:
        writer.send_signal(signal.SIGCONT)
    assert counts("work") == {"FINISHED": 1001}


def test_after_the_writer_s_death_the_program_runs_and_a_query_says_so(session, eventually):
    finish([work.remote(0)])
    assert counts("work") == {"FINISHED": 1}
    writer_of(session_name()).kill()
    killed = {"name": session_name(), "state": "KILLED"}.items()
    eventually(lambda: any(killed <= each.items() for each in state.list_sessions()))
    sunglint.get(work.remote(1))
    with pytest.warns(UserWarning, match="writer has stopped"):
        assert counts("work") == {"FINISHED": 1}


def test_a_program_whose_history_cannot_be_written_runs_with_one_warning(tmp_path):
    (tmp_path / "file").touch()
    program = "import sunglint; print(sunglint.get(sunglint.remote(lambda: 7).remote()))"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"SUNGLINT_HOME": str(tmp_path / "file" / "home")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "7\n")
    assert done.stderr.count("history cannot be written") == 1


def test_a_session_without_a_history_is_named():
    with pytest.raises(ServerUnavailable, match="no history of a session 'nowhere'"):
        state.list_tasks(session="nowhere")
