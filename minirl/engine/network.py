"""Which network interface gloo listens on.

Left alone, gloo takes the address of the host's name. On many systems that is a loopback address, which no other
node can reach. On one node it can be a public address, which no one needs to reach.
"""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import sys

from minirl.engine.rendezvous import Rendezvous

_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def choose_gloo_interface(rendezvous: Rendezvous) -> None:
    """Set GLOO_SOCKET_IFNAME to the interface that leads to the other nodes, unless the user has set it."""
    address = _address_for_other_nodes(rendezvous) if len(set(rendezvous.nodes)) > 1 else _LOOPBACK
    if name := _interface_with(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_for_other_nodes(rendezvous: Rendezvous) -> str | None:
    """Return the address from which this node reaches the store, since that route is known to work."""
    assert rendezvous.address
    own = _address_towards(rendezvous.address[0])
    addresses = rendezvous.gather("address", own)
    if own and ipaddress.ip_address(own).is_loopback:  # the store is on this node
        for other in addresses:
            if other is None or not ipaddress.ip_address(other).is_loopback:
                return other and _address_towards(other)
    return own


def _address_towards(host: str) -> str | None:
    """Ask the routing table which IPv4 address a packet to `host` would come from. Nothing is sent."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]
    return None


def _interface_with(address: str | None) -> str | None:
    if sys.platform != "linux":
        return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
