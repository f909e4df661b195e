"""Files at http:// and https:// addresses, as a filesystem that can only be read."""

from __future__ import annotations

import base64
import http.client
import io
import shutil
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core import uris

_BUSY = (429, 500, 502, 503, 504)
_PAUSES_S = (0.2, 1, 4)
_TIMEOUT_S = 60
"""For a connection, and for each read from it."""


class WebHandler(pafs.FileSystemHandler):  # type: ignore[misc]
    """Its paths are whole addresses."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WebHandler)

    def get_type_name(self) -> str:
        return "http"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: Sequence[str]) -> list[pafs.FileInfo]:
        infos = []
        for url in paths:
            try:
                size = _size_if_ranged(url)
                infos.append(pafs.FileInfo(url, pafs.FileType.File, size=size or 0))
            except FileNotFoundError:
                infos.append(pafs.FileInfo(url, pafs.FileType.NotFound))
        return infos

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        return []

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(_Body(_get(path)), mode="r")

    def open_input_file(self, path: str) -> pa.NativeFile:
        if (size := _size_if_ranged(path)) is not None:
            return pa.PythonFile(_Ranges(path, size), mode="r")
        copy = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the file that wraps it)
        with _Body(_get(path)) as body:
            shutil.copyfileobj(body, copy)
        copy.seek(0)
        return pa.PythonFile(copy, mode="r")

    def _refuse(self, *args: Any) -> NoReturn:
        raise OSError("Files at http:// and https:// addresses can only be read.")

    create_dir = delete_dir = delete_dir_contents = delete_root_dir_contents = _refuse
    delete_file = move = copy_file = open_output_stream = open_append_stream = _refuse


class _Body(io.RawIOBase):
    """A response whose reads raise if it is cut short, where http.client's would just end."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self._response = response

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        try:
            content = self._response.read(None if size < 0 else size)
        except http.client.HTTPException as error:
            raise ConnectionError(f"The server's answer broke off: {error!r}") from None
        if len(content) < size and self._response.length:
            raise ConnectionError(f"The server's answer lacks {self._response.length} bytes.")
        return content

    def close(self) -> None:
        self._response.close()
        super().close()


class _Ranges(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        if stop <= self._position:
            return b""
        response = _get(self._url, f"{self._position}-{stop - 1}")
        with _Body(response) as body:
            if response.status != http.HTTPStatus.PARTIAL_CONTENT:
                raise OSError("The server sent a whole file when it was asked for a part.")
            content = body.read()
        self._position += len(content)
        return content


def _size_if_ranged(url: str) -> int | None:
    """None if the server does not send parts of the file. A signed address would refuse HEAD."""
    with _get(url, "0-0") as response:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdigit() else None


def _get(url: str, byte_range: str | None = None) -> http.client.HTTPResponse:
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    address = urllib.parse.quote(parts._replace(netloc=host).geturl(), safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(address)
    if byte_range:
        request.add_header("Range", f"bytes={byte_range}")
    if login:
        token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    shown = uris.without_secrets(url)
    try:
        return _patiently(request)
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and byte_range == "0-0":
            return _get(url)  # An empty file has no first byte.
        kind = FileNotFoundError if error.code in (404, 410) else OSError
        raise kind(f"{shown} answered {error.code} {error.reason}.") from None
    except http.client.InvalidURL:
        raise OSError(f"{shown} is not a valid address.") from None
    except (OSError, http.client.HTTPException) as error:
        raise ConnectionError(
            f"{shown} did not answer: {getattr(error, 'reason', error)}"
        ) from None


def _patiently(request: urllib.request.Request) -> http.client.HTTPResponse:
    """Ask again a few times if the server says that it is busy."""
    pauses = list(_PAUSES_S)
    while True:
        try:
            response: http.client.HTTPResponse = urllib.request.urlopen(request, timeout=_TIMEOUT_S)
            return response
        except urllib.error.HTTPError as error:
            if error.code not in _BUSY or not pauses:
                raise
            error.close()
        time.sleep(pauses.pop(0))
