"""Who is answered, and the headers that keep a page from loading or running anything foreign."""

import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.requests import Request

from tilefwk.base.errors import InputError

TOKEN_COOKIE = "tilefwk_token"
# Plotly adds empty <style> elements and attributes, and fills them through the CSS object model.
# Its heatmaps are data: images.
_EMPTY_STYLE = "'unsafe-hashes' 'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
SECURITY_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; "
        "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_HOST_HEADER = re.compile(r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<plain>[^:]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    """Tell whether a host is this machine, by its spelling alone.

    Another name may resolve elsewhere tomorrow.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    """The address that the dashboard is bound to, and the token that it asks for."""

    host: str = "127.0.0.1"
    token: str | None = None

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.host):
            fix = "add --token, or set TILEFWK_DASHBOARD_TOKEN"
            raise InputError(f"other machines could reach {self.host!r}", fix, "--host")
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            fix = "use ASCII letters, digits and punctuation, with no spaces"
            raise InputError("the token would not fit in an HTTP header", fix, "--token")

    def accepts_host(self, header: str) -> bool:
        """A web page can point a name of its own at 127.0.0.1, and would then read the store."""
        if not is_loopback(self.host):
            return True
        match = _HOST_HEADER.fullmatch(header)
        return bool(match and is_loopback(match["bracketed"] or match["plain"]))

    def is_token(self, offered: str) -> bool:
        return bool(self.token and secrets.compare_digest(offered.encode(), self.token.encode()))

    def admits(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        return (
            self.token is None
            or (scheme.lower() == "bearer" and self.is_token(bearer))
            or self.is_token(request.cookies.get(TOKEN_COOKIE, ""))
        )
