"""Tables as CSV files."""

import csv
import io
from collections.abc import Callable, Sequence
from dataclasses import replace

from fastapi import Response

from tilefwk.report.stored_results import ResultRow
from tilefwk.report.table import FLAT_NAMES, flat_row
from tilefwk.report.text import inert_cell
from tilefwk.storage.browsing import Listing, Page

_PAGE_ROWS = 20_000  # each page sorts the table anew, so they are large


def csv_download(
    name: str, read: Callable[[Listing], Page[ResultRow]], listing: Listing, origins: Sequence[str]
) -> Response:
    """Write every row that matches the listing's search, in its order, with these origins."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*FLAT_NAMES, *origins])
    listing = replace(listing, skip=0, most=_PAGE_ROWS)
    while rows := read(listing).rows:
        for row in rows:
            cells = [*flat_row(row.result).values(), *(row.origin[each] for each in origins)]
            writer.writerow(inert_cell(each) if isinstance(each, str) else each for each in cells)
        listing = replace(listing, skip=listing.skip + listing.most)
    attachment = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return Response(text.getvalue(), media_type="text/csv", headers=attachment)
