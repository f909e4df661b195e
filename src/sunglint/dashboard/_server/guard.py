"""The one door: which requests get in, and the headers that every answer carries."""

from __future__ import annotations

import hmac
import re

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sunglint.dashboard._server.answers import refusal

# Any port, since a tunnel may change it. A name that an attacker's DNS answers for is refused.
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_NO_TOKEN = (
    "The token is missing or wrong. Each start of the dashboard makes a new one, so open the whole "
    "link that it printed last"
)
_HEADERS = {
    # Plotly makes <style> elements.
    "content-security-policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app = app
        self._token = token
        # Browsers share a host's cookies among its ports, and so among dashboards.
        self._cookie = f"sunglint-{port}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                is_file = scope["path"].startswith("/static/")
                headers["cache-control"] = "private, no-cache" if is_file else "no-store"
            await send(message)

        answer = self._intercept(Request(scope)) or self._app
        await answer(scope, receive, send_with_headers)

    def _intercept(self, request: Request) -> Response | None:
        if not _LOOPBACK.fullmatch(request.headers.get("host", "")):
            return refusal(403, "The dashboard answers only to 127.0.0.1, [::1] and localhost.")
        if request.method not in ("GET", "HEAD"):
            return refusal(405, "The dashboard is read-only: use GET.", {"allow": "GET, HEAD"})
        if request.scope["path"] == "/" and self._is_token(request.query_params.get("token", "")):
            # This takes the token out of the address bar. The browser keeps the link's fragment.
            response = RedirectResponse("/", 303)
            # "strict" would withhold it after a link on another site, such as a notebook's.
            response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        has_bearer = scheme.lower() == "bearer" and self._is_token(bearer)
        if has_bearer or self._is_token(request.cookies.get(self._cookie, "")):
            return None
        challenge = {"www-authenticate": "Bearer"}
        if request.scope["path"] == "/":  # A person reads this one.
            return PlainTextResponse(f"{_NO_TOKEN}.", 401, challenge)
        reason = f"{_NO_TOKEN}. A program sends its token as 'Authorization: Bearer TOKEN'."
        return refusal(401, reason, challenge)

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.encode(), self._token.encode())
