"""Bytes as text."""

from tilefwk.base.errors import InputError

# GB18030 contains GBK, which Chinese Windows saves in. With cp1252, short GBK names are misread.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030"]
_MOST_MESS = 2.0  # the default refuses UTF-8 with rare letters; UTF-16 read as UTF-8 scores 4


def encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes  # slow to import, and a lookup reads no file

    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=_MOST_MESS)
    # The library's own ranking reads a short UTF-8 name such as `Δw` as GB18030.
    if any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf_8_sig"
    if best := matches.best():
        return best.encoding
    raise InputError("the file is not text in UTF-8, UTF-16 or GBK", "save it as UTF-8")


def decoded(data: bytes) -> str:
    return data.decode(encoding_of(data))
