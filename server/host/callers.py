"""Who is calling, which decides the episode of an HTTP call that names none."""

import os
import re
import secrets
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from typing import Self

from starlette.requests import Request

_PRIVATE = ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
_INTERNAL = tuple(map(ip_network, (*_PRIVATE, "127.0.0.0/8", "::1/128")))


@dataclass(frozen=True, slots=True)
class Caller:
    """A caller is known by the cookie that it returns, or else by its address."""

    id: str
    new_cookie: str | None = None
    """The cookie to offer to a caller that returned none."""

    @classmethod
    def of_request(cls, request: Request) -> Self:
        cookie = request.cookies.get(_cookie_name(request), "")
        if re.fullmatch("[0-9a-f]{32}", cookie):
            return cls(cookie)
        return cls(_address_of(request), new_cookie=secrets.token_hex(16))

    def cookie_header(self, request: Request) -> str:
        """Write `Set-Cookie`. The cookie only selects an episode: it never stands for the key."""
        # In another site's frame, as on a Space, a browser keeps only a partitioned cookie.
        is_https_page = request.headers.get("origin", "").startswith("https://")
        sites = "SameSite=None; Secure; Partitioned" if is_https_page else "SameSite=Strict"
        return f"{_cookie_name(request)}={self.new_cookie or self.id}; Path=/; HttpOnly; {sites}"


def _cookie_name(request: Request) -> str:
    """Name the port, since a client sends a host's cookies to all of its ports."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("host", ""))
    return f"caller_{port[1]}" if port else "caller"


def _address_of(request: Request) -> str:
    """Find the caller's address. Only on a Space is a proxy known to stand in front."""
    if not os.getenv("SPACE_ID"):
        return request.client.host if request.client else ""
    # There the peer changes with each request, so it says nothing. Each proxy adds to the end of
    # the header, and a caller can forge only what stands before its own, public address.
    hops = [hop.strip() for hop in ",".join(request.headers.getlist("x-forwarded-for")).split(",")]
    return next((hop for hop in reversed(hops) if not _is_internal(hop)), hops[0])[:64]


def _is_internal(hop: str) -> bool:
    try:
        return any(ip_address(hop) in network for network in _INTERNAL)
    except ValueError:
        return False
