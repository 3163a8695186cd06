"""Tells whether an address is on this host, so that nothing for it is sent to a proxy."""

import ipaddress
import re
import urllib.parse


def local_host(address: str) -> str | None:
    """The loopback IP address that a URL, a gRPC target or HOST:PORT names; else None."""
    authority = re.sub(r"^(\w+://+|(dns|ipv4|ipv6):)", "", address)
    try:
        host = (urllib.parse.urlsplit(f"//{authority}").hostname or "").removesuffix(".")
        if host == "localhost" or host.endswith(".localhost"):
            return "127.0.0.1"
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    ip = getattr(ip, "ipv4_mapped", None) or ip
    if ip.is_unspecified:  # connecting to it reaches loopback
        return "127.0.0.1" if ip.version == 4 else "::1"
    return str(ip) if ip.is_loopback else None
