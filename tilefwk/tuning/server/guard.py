"""A middleware that asks every request for the API key.

vLLM itself guards only a few prefixes such as /v1, and leaves /invocations and others open. This
file is copied to where the server's own Python finds it, so it imports nothing of tilefwk.
"""

import os
from secrets import compare_digest
from typing import Any


class RequireKey:
    def __init__(self, app: Any) -> None:
        self._app, self._wanted = app, f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or compare_digest(given, self._wanted):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})
