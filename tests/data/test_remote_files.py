"""Reading from an object store and from a web server, both on loopback."""

import gzip
import http.server
import io
import itertools
import threading
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sunglint import data
from sunglint.core.storage.location import Location
from sunglint.data.checkpoint import CheckpointConfig
from sunglint.util import state

pytestmark = pytest.mark.usefixtures("shared_session")
one_engine = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def parquet(**columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content)
    return content.getvalue()


def upload(s3, path, content):
    with s3.filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(content)


def whole_text_of_failure(action):
    with pytest.raises((OSError, ValueError)) as caught:
        action()
    return "".join(traceback.format_exception(caught.value))


def test_folders_globs_and_lists_are_read_from_an_object_store(s3):
    root = s3.new_path()
    for n in range(3):
        upload(s3, f"{root}/n={n}/a.parquet", parquet(x=[n]))
        upload(s3, f"{root}/n={n}/a b.csv.gz", gzip.compress(f"x\n{n}\n".encode()))
    expected = [{"x": n, "n": str(n)} for n in range(3)]
    assert data.read_parquet(s3.uri(root), override_num_blocks=1).take_all() == expected
    assert data.read_csv(s3.uri(f"{root}/*/*.gz")).take_all() == expected
    listed = [s3.uri(f"{root}/n={n}/a b.csv.gz") for n in (2, 0)]
    assert data.read_csv(listed).take_all() == expected[::-2]
    named = data.read_binary_files(f"{root}/n=1", filesystem=s3.filesystem, include_paths=True)
    assert named.take(1) == [{"bytes": b"x\n1\n", "path": f"{root}/n=1/a b.csv.gz"}]


@one_engine
def test_an_object_stores_errors_name_the_path_and_never_the_secret(s3):
    root = s3.new_path()
    upload(s3, f"{root}/cut.parquet", parquet(x=[1])[:-9])
    uri = s3.uri(root)
    refused = uri.replace(s3.secret_key, f"{s3.secret_key}-wrong")
    for paths in (uri, s3.uri(f"{root}/gone"), refused, f"{uri}&typo=1", [uri, refused]):
        text = whole_text_of_failure(lambda paths=paths: data.read_parquet(paths).take_all())
        assert root in text
        assert s3.secret_key not in text


FILES = {
    "a.parquet": parquet(x=[1, 2]),
    "a.csv.gz": gzip.compress(b"x\n1\n2\n"),
    "cut.txt": b"a\nb",
}


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        _, kind, name = self.path.partition("?")[0].split("/")
        if kind == "busy" and next(self.server.requests) == 0:
            return self.send_error(503)
        if (content := FILES.get(name)) is None:
            return self.send_error(404)
        wanted = self.headers.get("Range") if kind == "ranges" else None
        self.send_response(206 if wanted else 200)
        if wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
            content = content[first : last + 1]
        self.send_header("Content-Length", len(content) + (name == "cut.txt"))
        self.end_headers()
        return self.wfile.write(content)

    def log_message(self, *args):
        pass


@pytest.fixture
def address():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.requests = itertools.count()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:hunter2@127.0.0.1:{server.server_port}/{{}}?token=hunter2".format
        server.shutdown()


@one_engine
@pytest.mark.parametrize("kind", ["ranges", "whole", "busy"])
def test_files_are_read_from_a_web_server(address, kind):
    assert data.read_parquet(address(f"{kind}/a.parquet")).take_all() == [{"x": 1}, {"x": 2}]
    rows = data.read_csv(address(f"{kind}/a.csv.gz"), include_paths=True).take_all()
    assert [row["x"] for row in rows] == [1, 2]
    assert rows[0]["path"].endswith(f"/{kind}/a.csv.gz")
    assert "hunter2" not in rows[0]["path"]


@one_engine
@pytest.mark.parametrize(("name", "cause"), [("gone", "no file"), ("cut.txt", "lacks 1 bytes")])
def test_a_web_servers_errors_name_the_address_and_never_the_secret(address, name, cause):
    text = whole_text_of_failure(lambda: data.read_text(address(f"whole/{name}")).take_all())
    assert f"/whole/{name}" in text
    assert cause in text
    assert "hunter2" not in text


def test_no_credential_reaches_the_history_the_logs_or_a_checkpoint(
    s3, address, tmp_path, eventually, caplog
):
    def fail(row):
        raise ZeroDivisionError

    out, saved, web = s3.new_uri(), s3.new_uri(), data.read_csv(address("whole/a.csv.gz"))
    web.context.checkpoint_config = CheckpointConfig(
        None, saved, generated_id_column="row", delete_checkpoint_on_success=False
    )
    web.write_parquet(out)
    web.context.checkpoint_config = None
    said = []
    for dataset in (data.read_parquet(out), web, data.read_text(address("whole/cut.txt"))):
        (dataset := dataset.map(fail)).set_name(tmp_path.name)
        with pytest.raises((ZeroDivisionError, OSError)) as caught:
            dataset.write_csv(s3.new_uri())
        said += [repr(dataset), repr(dataset.context), *traceback.format_exception(caught.value)]

    def recorded():
        events = state.list_events(limit=100_000)
        ours = [e["fields"] for e in events if e["kind"] == "data.state"]
        failed = [e for e in ours if (e["name"], e["state"]) == (tmp_path.name, "FAILED")]
        return len(failed) == 3 and repr(events)

    kept = Location.parse(saved)
    said += [repr((kept / name).read()) for name, size in kept.tree().items() if size]
    said += [eventually(recorded), repr(state.list_tasks(detail=True, limit=100_000)), caplog.text]
    said += [repr(data.read_parquet(out).take_all())]
    assert "/whole/cut.txt" in eventually(recorded)
    assert [text for text in said if "hunter2" in text or s3.secret_key in text] == []
