"""Bytes as text."""


def decoded(data: bytes) -> str:
    """Decode by the byte order mark, else as UTF-8, or as Chinese or Western Windows saves."""
    from bs4 import UnicodeDammit  # slow to import, and a lookup reads no file

    return UnicodeDammit(data, user_encodings=["utf-8", "gb18030", "cp1252"]).unicode_markup or ""
