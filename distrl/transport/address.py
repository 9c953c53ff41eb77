"""`tcp://HOST:PORT`, or `ipc://@NAME` for the private socket between a learner and its own actors."""

import ipaddress
import re
import sys
from typing import NamedTuple

_FORM = re.compile(r"tcp://(?P<host>\*|[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\]):(?P<port>[0-9]{1,5})")
_LOOPBACK_OF_WILDCARD = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_LOCAL_FORM = re.compile(r"ipc://(@[a-z0-9-]+)")

HAS_LOCAL_SOCKETS = sys.platform == "linux"


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str, may_be_local: bool = False) -> "Address":
        if may_be_local and (local := _LOCAL_FORM.fullmatch(text)):
            return Address(local[1], 0)
        match = _FORM.fullmatch(text)
        if not match or int(match["port"]) > 65535:
            raise ValueError("should look like tcp://HOST:PORT, such as tcp://127.0.0.1:5555")
        return Address(match["host"], int(match["port"]))

    def __str__(self) -> str:
        return f"ipc://{self.host}" if self.is_local else f"tcp://{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return self.host.startswith("@")

    @property
    def is_ipv6(self) -> bool:
        return self.host.startswith("[")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"

    def from_this_machine(self) -> "Address":
        """Where a local process finds a socket that is bound to this address."""
        return self._replace(host=_LOOPBACK_OF_WILDCARD.get(self.host, self.host))
