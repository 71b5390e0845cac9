"""Checks where a process's sockets are bound."""

import ipaddress


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
