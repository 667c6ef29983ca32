#!/usr/bin/env python3
"""A real tiled kernel on the CPU, to try `tune --measure` without an NPU: a blocked transpose.

    transpose.py REQUEST.json            times the tiling, and saves a checksum of its result
    transpose.py --check REQUEST.json    exits with 1 if that result was wrong

It needs only the standard library. Short tiles pay for many slices, and tall ones miss the cache.
"""

import json
import sys
import time
import zlib
from array import array
from pathlib import Path


def transposed(source, rows, columns, tile_rows, tile_cols):
    target = array("i", bytes(4 * rows * columns))
    for top in range(0, rows, tile_rows):
        bottom = min(top + tile_rows, rows)
        for left in range(0, columns, tile_cols):
            for column in range(left, min(left + tile_cols, columns)):
                strip = source[top * columns + column : bottom * columns : columns]
                target[column * rows + top : column * rows + bottom] = strip
    return target


def main():
    request = json.loads(Path(sys.argv[-1]).read_text())
    rows, columns = request["op"]["shape"]["rows"], request["op"]["shape"]["cols"]
    source = array("i", range(rows * columns))
    checksum_file = Path(request["output_folder"], "checksum")
    if "--check" in sys.argv:
        wanted = b"".join(source[column::columns].tobytes() for column in range(columns))
        sys.exit(0 if checksum_file.read_text() == str(zlib.crc32(wanted)) else "the sums differ")
    start_ns = time.process_time_ns()
    result = transposed(source, rows, columns, **request["tiling"])
    time_us = (time.process_time_ns() - start_ns) / 1000
    checksum_file.write_text(str(zlib.crc32(result)))
    print(f"time_us: {time_us}")


if __name__ == "__main__":
    main()
