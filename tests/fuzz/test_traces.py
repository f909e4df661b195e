"""The traces and the service-time formulas of `sunglint serve replay`."""

import datetime
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sunglint.serve._replay import traces
from tests.fuzz.fuzzing import AWKWARD_TEXT, DEEP, fuzz, may_refuse, spliced, texts

TRACES = [
    b"time,service_s,Tokens\n0.5,0.25,10\n1.5,1,20\n",
    b"Title\r\n\r\nTimestamp;Duration ms\r\n31.01.2025 14:00:05,25;1.234,5\r\n",
    b'arrival\tduration\n"2025-01-31T14:00:05+01:00"\t2\n2025-01-31T14:00:06Z\t3\n',
    "1700000000000,1\n1700000000500,2\n".encode("utf-16"),
]
PIECES = st.binary(max_size=2) | st.sampled_from(
    [
        *(each.encode(errors="surrogatepass") for each in AWKWARD_TEXT),
        *(b",", b";", b'"', b"\r", b"# ", b" PM", b"+99", b"e308", b"-1e308", b"x" * 2**17),
    ]
)
FORMATS = [None, "seconds", "days", "%d.%m.%Y %H:%M:%S,%f", "%Y-%m-%dT%H:%M:%S%z"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.csv"


def check_trace(file, content, **options):
    file.write_bytes(content)
    with may_refuse(ValueError, naming=r"trace\.csv: \w"):
        requests = traces.read_csv(file, **options)
        arrivals = [each.arrives_at for each in requests]
        assert arrivals[0] == 0
        assert arrivals == sorted(arrivals)
        assert all(each <= traces.LONGEST_S for each in arrivals)
        assert all(0 <= each.service_s <= traces.LONGEST_SERVICE_S for each in requests)


@fuzz
@given(
    spliced(TRACES, PIECES) | st.binary(), st.sampled_from([None, "1"]), st.sampled_from(FORMATS)
)
@example(b"time\n1e308\n", "1", "days")
@example(b"time\n" + b"1," * 60_000 + b"x\n", "1", None)
def test_a_damaged_trace_gives_sound_requests_or_is_named(file, content, service, time_format):
    check_trace(file, content, service=service, time_format=time_format)


@fuzz
@given(
    spliced(["Tokens / 100 + 0.2", "2 * (service_s - -1)"], texts | st.sampled_from("()*/-'\\")),
    st.none() | spliced(FORMATS[3:], texts),
)
@example("-" * DEEP + "1", None)
@example("1e308 * 1e308 * 0", None)
@example("1", "%H %H")
def test_a_formula_and_a_time_format_are_used_or_refused(file, service, time_format):
    check_trace(file, TRACES[0], service=service, time_format=time_format)


@fuzz
@given(
    st.lists(st.tuples(st.integers(0, 10**8), st.integers(0, 10**5)), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_a_trace_reads_as_it_was_written(file, rows, delimiter, ending, encoding, as_dates):
    def moment(ms):
        if not as_dates:
            return f"{1_700_000_000 + ms / 1000:.4f}"
        return str(datetime.datetime(2024, 12, 31) + datetime.timedelta(milliseconds=ms))

    lines = [("time", "duration_ms"), *((moment(at), str(took)) for at, took in rows)]
    file.write_bytes(ending.join(map(delimiter.join, lines)).encode(encoding))
    first = min(rows)[0]
    for request, (at, took) in zip(traces.read_csv(file), sorted(rows), strict=True):
        assert math.isclose(request.arrives_at, (at - first) / 1000, abs_tol=1e-5)
        assert math.isclose(request.service_s, took / 1000)
