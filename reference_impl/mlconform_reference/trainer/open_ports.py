"""TensorFlow's server always binds 0.0.0.0, and runs the code of anyone who connects to it."""

import ipaddress
import socket
from collections.abc import Collection

import psutil

from mlconform_reference.trainer.errors import ConfigError


def require_private(addresses: Collection[str]) -> None:
    """Refuse a cluster that names only loopback, where other machines could still reach it."""
    # An interface that is down counts too, if it has an address: it may come up during the run.
    families = (socket.AF_INET, socket.AF_INET6)
    outward = [
        name
        for name, own in psutil.net_if_addrs().items()
        if not all(_is_local(each.address) for each in own if each.family in families)
    ]
    if addresses and outward and all(map(_is_loopback, addresses)):
        raise ConfigError(
            "The cluster names only loopback addresses, but TensorFlow would listen on every "
            f"address, and anyone who reaches this machine over {', '.join(outward)} could run "
            "code on it. Start all workers in one network namespace that has only loopback: "
            "unshare --map-root-user --net sh -c 'ip link set lo up && YOUR_SCRIPT'. Or use "
            "runtime.distribution_strategy=mirrored, which opens no port. If a firewall guards "
            "the ports, set runtime.allow_open_ports=true."
        )


def _is_loopback(address: str) -> bool:
    host = address.rpartition("//")[2].rpartition(":")[0].strip("[]") or "localhost"
    try:
        return all(_is_local(str(each[4][0])) for each in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        return host.lower().rstrip(".").endswith("localhost")


def _is_local(number: str) -> bool:
    address = ipaddress.ip_address(number)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
