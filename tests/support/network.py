"""Network namespaces on one bridge, each of which can be cut off. It takes root."""

import contextlib
import os
import subprocess


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Network:
    """The test's own process is at `host`. The addresses are those set aside for benchmarks."""

    def __init__(self):
        self._name = f"lv{os.getpid()}"
        self._prefix = f"198.18.{os.getpid() % 250}"
        self.host = f"{self._prefix}.1"
        self._undo = contextlib.ExitStack()
        self._count = 0

    def __enter__(self):
        _ip("link", "add", self._name, "type", "bridge")
        self._undo.callback(_ip, "link", "delete", self._name)
        _ip("address", "add", f"{self.host}/24", "dev", self._name)
        _ip("link", "set", self._name, "up")
        return self

    def add_host(self):
        """Returns its name and its address."""
        self._count += 1
        name, address = f"{self._name}-{self._count}", f"{self._prefix}.{self._count + 1}"
        _ip("netns", "add", name)
        self._undo.callback(_ip, "netns", "delete", name)
        _ip("link", "add", name, "type", "veth", "peer", "name", "eth0", "netns", name)
        self._undo.callback(_ip, "link", "delete", name)
        _ip("link", "set", name, "master", self._name, "up")
        _ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            _ip("-n", name, "link", "set", device, "up")
        return name, address

    def cut(self, name):
        """Its packets vanish, and its link stays up."""
        _ip("link", "set", name, "nomaster")

    def part(self, names, are_apart=True):
        """These hosts reach the test's own process, but not each other."""
        for name in names:
            _ip(
                "link",
                "set",
                name,
                "type",
                "bridge_slave",
                "isolated",
                "on" if are_apart else "off",
            )

    def mend(self, name):
        _ip("link", "set", name, "master", self._name)

    def __exit__(self, *_):
        self._undo.close()
