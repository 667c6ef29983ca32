"""The web application: its routes, its guard, and how a failure becomes a page or a JSON error."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import quote, urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from tilefwk.base import home
from tilefwk.base.errors import StoreError
from tilefwk.dashboard import json_api, monitoring, pages
from tilefwk.dashboard.guard import SECURITY_HEADERS, TOKEN_COOKIE, Access
from tilefwk.dashboard.pages import render
from tilefwk.dashboard.rendering import PLOTLY_SCRIPT
from tilefwk.storage.database import Database

_FOR_PROGRAMS = ("/api/", "/metrics")
_WITHOUT_TOKEN = ("/static/", "/healthz")


def create_app(database_url: str | None = None, access: Access | None = None) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(title="tilefwk", docs_url=None, redoc_url=None, openapi_url="/api/openapi.json")
    app.state.database_url = database_url or home.database_url()
    app.state.store_name = Database(app.state.database_url).name
    app.state.access = access or Access()
    app.middleware("http")(_guard)
    for error in (HTTPException, RequestValidationError, StoreError):
        app.add_exception_handler(error, _explain_failure)
    for module in (pages, json_api, monitoring):
        app.include_router(module.router)
    app.get("/static/plotly.min.js", include_in_schema=False)(_plotly)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    return app


def _plotly() -> FileResponse:
    return FileResponse(str(PLOTLY_SCRIPT), headers={"Cache-Control": "max-age=86400"})


async def _guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
    access: Access = request.app.state.access
    response: Response
    if not access.accepts_host(request.headers.get("host", "")):
        response = PlainTextResponse("this dashboard answers only as localhost", 400)
    elif access.is_token(request.query_params.get("token", "")):
        response = _sign_in(request)
    elif access.admits(request) or request.url.path.startswith(_WITHOUT_TOKEN):
        response = await answer(request)
    else:
        response = _failure(request, 401, "this dashboard needs its token")
        response.headers["WWW-Authenticate"] = "Bearer"
    response.headers.update(SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-cache")
    return response


def _sign_in(request: Request) -> Response:
    """Moves the token from the address, where it would be seen and shared, into a cookie."""
    rest = urlencode([item for item in request.query_params.multi_items() if item[0] != "token"])
    path = "/" + quote(request.url.path.lstrip("/"))  # `//name` would be another host
    response = RedirectResponse(f"{path}?{rest}" if rest else path, 303)
    response.set_cookie(TOKEN_COOKIE, request.query_params["token"], httponly=True, samesite="lax")
    return response


def _explain_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _failure(request, error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        problems = (f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
        return _failure(request, 400, "; ".join(problems))
    return _failure(request, 503, str(error))


def _failure(request: Request, status: int, message: str) -> Response:
    if request.url.path.startswith(_FOR_PROGRAMS):
        return JSONResponse({"error": message}, status)
    return render(request, "failure.html", status, message=message)
