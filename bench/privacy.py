"""Takes out of a text what would tell a reader whose machine it came from."""

from __future__ import annotations

import contextlib
import os
import pwd
import re
import socket
from collections.abc import Iterable
from pathlib import Path

PATTERNS = {
    r"(?:GPU-|MIG-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}": "<uuid>",
    r"\b[0-9a-f]{32,}\b": "<key>",
    r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)": "<address>",
    # IPv6, and the addresses of cards.
    r"(?<![\w:])(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){3,}|[0-9a-f:]*::[0-9a-f:]*[0-9a-f])(?!\w)": "<address>",
    r"\b(?:enx|wlx)[0-9a-f]{12}\b": "<interface>",
    r"[\w.+-]+@[\w.-]+": "<account>",
    r"\b[a-z]+://\S+": "<url>",
    # Of a path outside the system's own folders, only the last name is kept.
    r"(?<![\w./>-])/(?!(?:dev|proc|sys|usr|lib)/)(?:[^\s/:'\"]+/)+": "<folder>/",
}


def own_names() -> list[str]:
    host = socket.gethostname()
    names = [host, *host.split(".", 1), os.environ.get("SUDO_USER", "")]
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        names.append(pwd.getpwuid(os.getuid()).pw_name)
    secret = re.compile("TOKEN|SECRET|PASSWORD|_KEY|^CLIQ_JOB$")
    names += [value for name, value in os.environ.items() if secret.search(name) and len(value) > 3]
    return [name for name in names if name not in ("", "root", "localhost")]


def scrub(text: str, checkout: Path, names: Iterable[str]) -> str:
    text = text.replace(f"{checkout}/", "").replace(str(checkout), ".")
    for pattern, stand_in in PATTERNS.items():
        text = re.sub(pattern, stand_in, text, flags=re.IGNORECASE)
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", "<name>", text, flags=re.IGNORECASE)
    return text
