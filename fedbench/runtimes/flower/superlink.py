"""`flower-superlink`, with only its Fleet API open to other machines.

Flower serves its Control and Runtime APIs on the nodes' port, and they ask for no login. Left open, they would let
anyone who can reach that port register a key, or run code at every hospital.
"""

from typing import Any

from flwr.superlink import extensions
from flwr.superlink.cli.flower_superlink import flower_superlink
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class FleetOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own = scope["type"] == "lifespan" or (scope.get("client") or ("",))[0] == "127.0.0.1"
        allowed = own or scope["path"].startswith("/v1/fleet/")
        app: Any = self._app if allowed else PlainTextResponse("Only SuperNodes are served here.", 403)
        await app(scope, receive, send)


if __name__ == "__main__":
    others = extensions.get_middleware()
    extensions.get_middleware = lambda: (Middleware(FleetOnly), *others)
    flower_superlink()
