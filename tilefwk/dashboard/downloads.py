"""Tables as CSV files."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import replace

from fastapi import Response

from tilefwk.report.text import inert_cell, stored_gain_text, tiling_text
from tilefwk.storage.browsing import Listing, Page

_TIMES = ("timing", "default_us", "time_us", "gain", "bound_us")
ENTRY_COLUMNS = ("hash", "name", "kind", "soc", "state", *_TIMES)
RESULT_COLUMNS = (
    *("hash", "name", "kind", "count", "source", *_TIMES),
    *("measured_us", "baseline", "apply", "tiling"),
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
            row["gain"] = stored_gain_text(row["default_us"], row["time_us"], row["gain_range"])
            writer.writerow(_cell(row[column]) for column in columns)
        listing = replace(listing, skip=listing.skip + listing.most)
    attachment = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(text.getvalue(), media_type="text/csv", headers=attachment)


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = tiling_text(value)
    return inert_cell(value) if isinstance(value, str) else value
