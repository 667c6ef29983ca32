"""What routes take from a request: the store, a run or kernel, and which page of a table."""

import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Path, Query, Request

from tilefwk.base.errors import suggest
from tilefwk.dashboard.kernel import KernelPage, read_kernel
from tilefwk.dashboard.overview import WINDOWS
from tilefwk.storage.browsing import ENTRY_ORDERS, RESULT_ORDERS, Listing, find_run
from tilefwk.storage.database import Database
from tilefwk.storage.runs import RunRecord

_LARGEST_INTEGER = 2**31 - 1  # of a SQL column
_MOST_ROWS = 500
_LONGEST_SEARCH = 200


def _open_store(request: Request) -> Iterator[Database]:
    """Open the store for each request, to see one that appears, returns or is replaced."""
    with Database(request.app.state.database_url, read_only=True) as database:
        yield database


Store = Annotated[Database, Depends(_open_store)]


def _run(database: Store, run_id: Annotated[int, Path(ge=0, le=_LARGEST_INTEGER)]) -> RunRecord:
    if run := find_run(database, run_id):
        return run
    raise HTTPException(404, f"there is no run {run_id}; old runs may have been pruned")


def _kernel(
    database: Store,
    function_hash: str,
    run: Annotated[int | None, Query(ge=0, le=_LARGEST_INTEGER)] = None,
) -> KernelPage:
    if re.fullmatch("[0-9a-f]{16}", function_hash) and (
        kernel := read_kernel(database, function_hash, run)
    ):
        return kernel
    raise HTTPException(404, "no entry and no run has a kernel of this hash")


def _listing(orders: Collection[str], default_sort: str) -> Any:
    def read(
        q: Annotated[str, Query(max_length=_LONGEST_SEARCH)] = "",
        sort: str = default_sort,
        page: Annotated[int, Query(ge=1, le=_LARGEST_INTEGER // _MOST_ROWS)] = 1,
        per_page: Annotated[int, Query(ge=1, le=_MOST_ROWS)] = Listing.most,
    ) -> Listing:
        if sort != default_sort and sort.removeprefix("-") not in orders:
            raise HTTPException(400, f"cannot sort by {sort[:40]!r}; {suggest(sort, orders)}")
        return Listing(q, sort, (page - 1) * per_page, per_page)

    return Depends(read)


def _window(window: str = "24h") -> str:
    if window not in WINDOWS:
        raise HTTPException(400, f"unknown window; choose from {', '.join(WINDOWS)}")
    return window


Run = Annotated[RunRecord, Depends(_run)]
Window = Annotated[str, Depends(_window)]
StoredKernel = Annotated[KernelPage, Depends(_kernel)]
EntryListing = Annotated[Listing, _listing(ENTRY_ORDERS, "-updated_at")]
ResultListing = Annotated[Listing, _listing(RESULT_ORDERS, "-total_us")]
SavingsListing = Annotated[Listing, _listing(RESULT_ORDERS, "-saved_us")]
MissListing = Annotated[Listing, _listing(["-cost_us"], "-cost_us")]
RunListing = Annotated[Listing, _listing(["-id"], "-id")]
