"""Tables as CSV files."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import replace

from fastapi import Response

from tilefwk.dashboard.rendering import row_gain_text
from tilefwk.report.text import inert_cell, tiling_text
from tilefwk.storage.browsing import Listing, Page

_TIMES = ("timing", "default_us", "time_us", "gain", "bound_us")
ENTRY_COLUMNS = ("hash", "name", "kind", "soc", "state", *_TIMES, "shape")
RESULT_COLUMNS = (
    *("hash", "name", "kind", "count", "source", *_TIMES),
    *("measured_us", "baseline", "apply", "tiling", "saved_us", "shape"),
)
_PAGE_ROWS = 20_000  # each page sorts the table anew, so they are large


def csv_download(
    name: str, columns: Sequence[str], read: Callable[[Listing], Page], listing: Listing
) -> Response:
    """Every row that matches the listing's search, in its order."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    listing = replace(listing, skip=0, most=_PAGE_ROWS)
    while rows := read(listing).rows:
        for row in rows:
            row["gain"] = row_gain_text(row)
            row["apply"] = row.get("route")  # as in the table: none for a tie
            writer.writerow(_cell(row[column]) for column in columns)
        listing = replace(listing, skip=listing.skip + listing.most)
    attachment = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(text.getvalue(), media_type="text/csv", headers=attachment)


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = tiling_text(value)
    return inert_cell(value) if isinstance(value, str) else value
