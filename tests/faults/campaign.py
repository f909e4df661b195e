"""The campaign's program: `python -m tests.faults.campaign ENGINE FOLDER FAULTS SEED`.

Faults come in bursts. After each, every workload must get on, so that no later kill can end a hang
unseen. Then the work stops, and the idle session is searched for what is left; so is the machine,
once the session has ended. The seed fixes the kinds and their order, but not the timing.
"""

import faulthandler
import itertools
import os
import random
import shutil
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import psutil

import sunglint
from sunglint.core import session as core_session
from sunglint.util import state
from tests.faults import family, leftovers, records
from tests.faults.faults import Faults
from tests.faults.loading import Loading
from tests.faults.promises import PATIENCE_S, Broken, wait_until_none
from tests.faults.scene import Scene
from tests.faults.serving import Serving, start_the_loop_of_handles
from tests.faults.training import Training

ROOT = Path(__file__).parents[2]
BURSTS = (2, 3, 4, 4)
"""Five failed starts in a row would end a training run, and a pack can cause only three."""
ONE_BURST = (100,)
"""For one pack on Ray, where each recovery takes many seconds."""


def plan(kinds, count, seed, bursts=BURSTS):
    """Bursts of kinds, drawn from whole packs. With no count, one pack."""
    chance = random.Random(seed)
    packs = (chance.sample(sorted(kinds), len(kinds)) for _ in itertools.count())
    cards = itertools.islice(itertools.chain.from_iterable(packs), count or len(kinds))
    while burst := list(itertools.islice(cards, chance.choice(bursts))):
        yield burst


def wait_for_progress(scene, workloads, patience_s=PATIENCE_S):
    def progress():
        scene.catch_up()
        return {words: counts for each in workloads for words, counts in each.progress().items()}

    goals = {words: count + more for words, (count, more) in progress().items()}

    def stuck():
        return ", ".join(words for words, (count, _) in progress().items() if count < goals[words])

    wait_until_none(stuck, patience_s)


def expect_within_patience():
    """Bounds the campaign's own calls into Sunglint, which have no timeouts."""
    signal.alarm(2 * PATIENCE_S)


def run(scene, count, seed):
    start_the_loop_of_handles()
    own_descriptors = leftovers.Descriptors([psutil.Process()])
    scene.start()
    session = core_session.engine().session.name
    scene.founders = family.members()
    descriptors = leftovers.Descriptors(scene.founders)
    chance = random.Random(seed)
    faults = Faults(scene, chance)
    loading, training, serving = workloads = Loading(scene), Training(scene), Serving(scene)
    scene.lanes += [lane for each in workloads for lane in each.lanes]
    for lane in (*loading.lanes, *training.lanes):
        lane.start()
    expect_within_patience()
    serving.deploy()
    for lane in serving.lanes:
        lane.start()
    expect_within_patience()
    wait_for_progress(scene, workloads)

    bursts = ONE_BURST if scene.engine == "ray" and not count else BURSTS
    for burst in plan(faults.kinds, count, seed, bursts):
        for kind in burst:
            expect_within_patience()
            time.sleep(chance.uniform(0, 0.1))
            faults.make(kind)
        faults.wait_for_the_lasting()
        expect_within_patience()
        wait_for_progress(scene, workloads)
        scene.log.write("   All are at work.")

    expect_within_patience()
    scene.stop_work()
    wait_until_none(lambda: unfinished(scene))
    summary = [each.finish() for each in workloads]
    scene.log.write("   The work has ended.")
    checks = [records.open_records, leftovers.held_cpus]
    if is_embedded := scene.engine == "embedded":  # Ray keeps descriptors, and lists no objects.
        checks += [leftovers.held_objects, descriptors.leaked]
    check_all(checks)
    sunglint.shutdown()
    scene.cluster.shutdown()
    folders = "/dev/shm", "/tmp", scene.disk / "tmp"
    checks = [leftovers.processes, lambda: leftovers.session_files(session, *folders)]
    check_all([*checks, own_descriptors.leaked] if is_embedded else checks)
    if (ending := state.list_sessions()[0]["state"]) != "ENDED":
        raise Broken(f"The session's history is {ending}.")
    scene.log.write(f"{len(scene.log.entries):,} faults: {'; '.join(summary)}.")


def unfinished(scene):
    names = [lane.name for lane in scene.lanes if lane.is_alive()]
    scene.catch_up()
    return names and f"these have not ended: {names}"


def check_all(checks):
    expect_within_patience()
    wait_until_none(lambda: "\n".join(filter(None, (check() for check in checks))))


def on_alarm(number, frame):
    faulthandler.dump_traceback()
    raise Broken("A call has not returned.")


def main(engine, folder, count, seed):
    family.adopt_orphans()
    warnings.simplefilter("ignore")  # A query warns while the history's disk is full.
    signal.signal(signal.SIGALRM, on_alarm)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    expect_within_patience()
    scene = Scene(engine, Path(folder))
    try:
        run(scene, int(count), int(seed))
    except BaseException:
        signal.alarm(0)
        scene.log.write(traceback.format_exc())
        family.kill_all()
        for name in ("home", "run"):  # The disk goes with this process.
            if (scene.disk / name).exists():
                shutil.copytree(scene.disk / name, scene.folder / name)
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
