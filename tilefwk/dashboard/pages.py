"""The pages."""

from fastapi import APIRouter, Request, Response

from tilefwk.dashboard.inputs import Store, Window
from tilefwk.dashboard.overview import read_overview
from tilefwk.dashboard.rendering import render

router = APIRouter(include_in_schema=False)


@router.get("/")
def overview(request: Request, database: Store, window: Window) -> Response:
    return render(request, "overview.html", overview=read_overview(database, window))
