"""Storage URIs: finding their filesystem, and keeping their credentials out of all text."""

from __future__ import annotations

import re
import string
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://(.*)", re.DOTALL)
_URI_IN_TEXT = re.compile(r"\b[a-zA-Z][a-zA-Z0-9+.-]{0,30}://[^\s'\"]+")
# A password may hold a "/" that its owner forgot to escape. Digits before the "/" are a port.
_LOGIN = re.compile(r"^(?:[^/?:]*:(?!\d+/)[^?]*|[^/?]*)@")
_HARMLESS_OPTIONS = frozenset({"endpoint_override", "region", "scheme"})


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None


def without_secrets(text: str) -> str:
    """A URI with no login, and no options but those that say where the server is."""
    if not (uri := _URI.match(text)):
        return text
    scheme, rest = uri.groups()
    # In Azure's container@account, a name alone is no login.
    if (login := _LOGIN.match(rest)) and (":" in login[0] or not scheme.startswith("abfs")):
        rest = rest[login.end() :]
    place, _, query = rest.partition("?")
    options = [(k, v) for k, v in parse_qsl(query) if k in _HARMLESS_OPTIONS and "@" not in v]
    return f"{scheme}://{place}?{urlencode(options, safe=':/')}".removesuffix("?")


def scrub(text: str) -> str:
    """`text`, such as a traceback, with the secrets taken out of each URI in it."""
    return _URI_IN_TEXT.sub(lambda uri: without_secrets(uri[0]), text)


def path_in(uri: str) -> str:
    """What stands between a URI's login and its options."""
    return without_secrets(uri).partition("://")[2].partition("?")[0]


def resolve(uri: str, what: str) -> tuple[Any, str]:
    """The filesystem and the path that `uri` names: pyarrow's if it has one, or else fsspec's."""
    from pyarrow.fs import FileSystem

    try:
        try:
            filesystem, path = FileSystem.from_uri(quote(uri, safe=string.punctuation))
        except ValueError as error:
            if "Unrecognized filesystem type" not in str(error):
                raise
            filesystem, path = _resolve_with_fsspec(uri)
        return filesystem, path
    except Exception as error:
        reason = scrub(str(error).replace(uri, without_secrets(uri)))
        if login := _LOGIN.match(uri.partition("://")[2]):
            for word in re.findall(r"[^:/@]{4,}", login[0]):
                reason = reason.replace(word, "***")
            if "/" in login[0]:
                reason += " In a URI's credentials, write '/' as %2F."
    # Out here, the error that quotes the whole URI is not even this one's context.
    raise ValueError(f"Cannot open {what}, {without_secrets(uri)}: {reason}")


def _resolve_with_fsspec(uri: str) -> tuple[Any, str]:
    try:
        import fsspec
    except ModuleNotFoundError:
        raise ValueError("pyarrow lacks this scheme. Install fsspec and its driver.") from None
    filesystem, path = fsspec.url_to_fs(uri)
    return filesystem, path
