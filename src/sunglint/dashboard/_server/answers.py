"""From a value or an error to an HTTP response."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from sunglint.dashboard._api.parameters import ApiError
from sunglint.history.folders import as_utf8
from sunglint.history.reader import MissingError, QueryTimeoutError

_MOST_BYTES = 16 * 2**20
_JSON = "application/json"


def answer(compute: Callable[[], Any]) -> Response:
    """What `compute` returns, or the reason why it could not."""
    try:
        body = msgspec.json.encode(compute())
    except ApiError as error:
        return refusal(error.status, str(error))
    except MissingError as error:
        return refusal(404, str(error))
    except QueryTimeoutError as error:
        return refusal(422, f"{error} Narrow it with a filter or a range of time.")
    except OSError as error:
        return refusal(409, str(error))
    except (json.JSONDecodeError, msgspec.DecodeError) as error:
        return refusal(409, f"The history holds a damaged record: {error}.")
    except (ValueError, OverflowError) as error:
        return refusal(400, str(error))
    if len(body) > _MOST_BYTES:
        return refusal(422, f"The answer is over {_MOST_BYTES >> 20} MiB. Ask for fewer rows.")
    return Response(body, media_type=_JSON)


def refusal(status: int, reason: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode({"error": as_utf8(reason)}), status, headers, _JSON)
