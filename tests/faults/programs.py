"""Runs a user's job again and again in an actor on the head, as a job scheduler would."""

import threading
import time
import traceback

import sunglint
from sunglint.exceptions import RayActorError, RayTaskError
from sunglint.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.faults.log import ANY_WORKER
from tests.faults.notes import take_role
from tests.faults.promises import Broken

PRELOAD = ("tests.faults.loading", "tests.faults.training")
"""Or importing them after each kill would be much of the campaign's time."""


class Program:
    def __init__(self, role):
        take_role(role)

    def run(self, job, *arguments):
        return job(*arguments)


class Lane(threading.Thread):
    """A thread of work. It keeps the error that ended it, for the campaign to raise."""

    def __init__(self, name, work):
        super().__init__(name=name, daemon=True)
        self._work, self.error = work, None

    def run(self):
        try:
            self._work()
        except BaseException as error:
            self.error = error


class Runner:
    """`excuses` has, for the words of each error that the docs allow, the faults that cause it."""

    def __init__(self, role, log, head_id, excuses):
        self._role, self._log, self._excuses = role, log, excuses
        home = NodeAffinitySchedulingStrategy(head_id, soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": home, "_preload": PRELOAD}
        self._class = sunglint.remote(**options)(Program)
        self._actor, self._last_began = None, 0

    def finish(self, job, *arguments):
        """Run the job until it succeeds, and return its value."""
        while True:
            began = time.monotonic()
            try:
                self._actor = self._actor or self._class.remote(self._role)
                value = sunglint.get(self._actor.run.remote(job, *arguments))
            except RayTaskError as error:
                self._excuse(error, began)
                time.sleep(0.05)
            except RayActorError as error:
                self._actor = None
                if not self._log.has({f"kill {self._role}", ANY_WORKER}, *self._since_last()):
                    raise Broken(f"Nothing killed the {self._role}, and it died.") from error
            else:
                return value
            finally:
                self._last_began = began

    def close(self):
        self._actor = None

    def _since_last(self):
        """It may have been killed between two jobs."""
        return self._last_began, time.monotonic()

    def _excuse(self, error, began):
        text = "".join(traceback.format_exception(error))
        for words, kinds in self._excuses.items():
            if words in text and self._log.has(kinds, began, time.monotonic()):
                return self._log.write(f"   The {self._role} failed: {words}")
        raise Broken(f"The {self._role} failed, and no fault allows that.") from error
