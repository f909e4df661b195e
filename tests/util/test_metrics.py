"""The instruments, and their way to a real session's endpoint."""

import math
import pickle
import re
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import sunglint
from sunglint.core import session as core_session
from sunglint.util.metrics import Counter, Gauge, Histogram


def tagged():
    return Counter("rows", tag_keys=("table",))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Counter(""), ValueError, "needs a name"),
        (lambda: Counter("rows", tag_keys=["table"]), TypeError, "tuple of strings"),
        (lambda: Counter("rows", tag_keys=(1,)), TypeError, "tuple of strings"),
        (lambda: tagged().inc(), ValueError, "needs a value for: table"),
        (lambda: tagged().inc(1, {"table": 1}), TypeError, "must be strings"),
        (lambda: tagged().set_default_tags({"other": "a"}), ValueError, "not among the tag_keys"),
        (lambda: tagged().set_default_tags({"table": 1}), TypeError, "must be strings"),
        (lambda: Counter("rows").inc(0), ValueError, "above 0"),
        (lambda: Counter("rows").inc(math.nan), ValueError, "above 0"),
        (lambda: Counter("rows").inc("1"), TypeError, "int or a float"),
        (lambda: Gauge("depth").set("1"), TypeError, "int or a float"),
        (lambda: Histogram("wait"), ValueError, "needs boundaries"),
        (lambda: Histogram("wait", boundaries=[0, 1]), ValueError, "above 0"),
        (lambda: Histogram("wait", "", [1], ("le",)), ValueError, "names the buckets"),
        (lambda: Histogram("wait", "", [1]).observe(math.nan), ValueError, "NaN"),
        (lambda: sunglint.init(metrics_export_port="80"), ValueError, "from 0 to 65535"),
    ],
)
def test_a_mistake_is_refused(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_name_that_prometheus_cannot_take_is_a_warning():
    with pytest.warns(UserWarning, match="will not be exported"):
        Counter("two words").inc()


def test_a_metric_can_be_pickled_and_starts_no_session():
    histogram = Histogram("wait", "How long.", [2, 1], ("queue",)).set_default_tags({"queue": "a"})
    copy = pickle.loads(pickle.dumps(histogram))
    copy.observe(1)
    assert copy.info == {
        "name": "wait",
        "description": "How long.",
        "tag_keys": ("queue",),
        "default_tags": {"queue": "a"},
        "boundaries": [2, 1],
    }
    assert not sunglint.is_initialized()


def test_every_process_reaches_one_endpoint(start, engine, eventually, request):
    place = (
        {"address": request.getfixturevalue("ray_address"), "num_cpus": None}
        if engine == "ray"
        else {}
    )
    start(engine=engine, _metrics_export_port=0, **place)
    url = sunglint.init(ignore_reinit_error=True).metrics_url
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def total(name, **labels):
        with opener.open(url, timeout=60) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    rows = tagged().set_default_tags({"table": "a"})

    @sunglint.remote
    def count():
        rows.inc(2)
        Histogram("wait", boundaries=[1, 2]).observe(2)

    @sunglint.remote(num_cpus=1)
    class Holder:
        def __init__(self):
            rows.inc(100, {"table": "b"})
            Gauge("depth").set(7)

    rows.inc(5, {"table": "caf\udce9"})  # As `os.listdir` gives a name that is not UTF-8.
    rows.inc()
    holder = Holder.remote()
    sunglint.get([count.options(name="count").remote() for _ in range(10)])
    eventually(lambda: total("ray_rows_total", table="a") == 21)
    assert total("ray_rows_total", table="caf\\udce9") == 5
    eventually(lambda: total("ray_wait_bucket", le="2.0") == 10)
    eventually(lambda: total("ray_depth") == 7)
    eventually(lambda: total("ray_tasks", Name="count", State="FINISHED") == 10)
    eventually(lambda: total("ray_actors", State="ALIVE") == 1)
    eventually(lambda: total("ray_resources", Name="CPU", State="USED") == 1)

    @sunglint.remote(max_calls=1)
    def count_and_exit():
        for _ in range(3):
            rows.inc(1, {"table": "c"})
            time.sleep(0.01)  # So that the last two fall in the pause between reports.

    sunglint.get(count_and_exit.remote())
    eventually(lambda: total("ray_rows_total", table="c") == 3)

    sunglint.kill(holder)
    eventually(lambda: total("ray_depth") == 0)
    assert total("ray_rows_total", table="b") == 100


def test_an_idle_session_reports_how_many_events_were_stored(start, eventually):
    start(metrics_export_port=0)
    url = core_session.engine().session.metrics_url
    sunglint.get([sunglint.remote(lambda: 1).remote() for _ in range(5)])

    def all_are_stored():
        with urllib.request.urlopen(url) as reply:
            text = reply.read().decode()
        pattern = r"^sunglint_history_events_(?:received|stored)_total\S* (\S+)"
        received, stored = map(float, re.findall(pattern, text, re.MULTILINE) or "00")
        return received == stored > 10

    eventually(all_are_stored)
