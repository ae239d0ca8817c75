"""Keep an engine off the network."""

import os

_LOOPBACK = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
}


def pin_to_loopback() -> None:
    """Call this before importing an engine.

    An engine that is not told its own address learns it by opening a socket toward a public one.
    """
    os.environ.update(_LOOPBACK)
