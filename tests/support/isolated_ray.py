"""Starts Ray on loopback alone. The caller runs under `unshare --map-root-user --net`."""

import fcntl
import os
import socket
import struct
from pathlib import Path
from typing import Any

SET_INTERFACE_FLAGS, UP = 0x8914, 0x1


def prepare_backend_options(home: str) -> dict[str, Any]:
    """Prepares this process and the empty directory `home`. Returns `service_backend_options`."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Run this in a network namespace of its own: unshare --map-root-user --net ...")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", UP))
    # Even with usage statistics off, Ray asks cloud metadata services where it is, unless this file tells it.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    return {
        "ray_init_config": {
            "address": "local",
            "_node_ip_address": "127.0.0.1",
            "_temp_dir": home,
            "include_dashboard": False,
            "num_cpus": 3,
            "num_gpus": 0,
            "object_store_memory": 100 * 2**20,
        },
        "remote_config": {"num_cpus": 1},
    }
