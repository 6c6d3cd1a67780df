"""A container engine, and the `docker` commands that the tests give it."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

import docker

from tests.support.daemon import READY
from tests.support.waiting import wait_until

REPOSITORY = Path(__file__).parents[2]
# In every name, so that an engine's other images, containers and volumes are left alone.
PREFIX = f"leveret-test-{uuid.uuid4().hex[:8]}"
IMAGE = f"localhost/{PREFIX}"
PATIENCE_SECONDS = 180
_CLONE_NEWNET = 0x40000000

_CONTAINERS_CONF = """
[containers]
# Podman's own are more than a process may ask for inside a sandbox.
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
[network]
network_backend = "netavark"
firewall_driver = "iptables"
network_config_dir = "{folder}/networks"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
helper_binaries_dir = ["{prefix}/lib/podman", "/usr/lib/podman", "/usr/libexec/podman", "/usr/bin"]
[engine.runtimes]
# Debian's. Under runc 1.4, a container that Docker's client made cannot fork.
runc = ["/usr/sbin/runc"]
"""
_SERVE = """
ip link set lo up
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
exec catatonit -- podman --root "$1/images" --runroot /run/podman system service --time 0 "$2"
"""


def attempt(*command, **options):
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    return done.stdout.strip()


def require(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    assert not missing, f"install {', '.join(missing)}: see docs/contributing.md"


def is_podman():
    return "Podman" in run("docker", "version")


def podman():
    """Podman's own client, for what Docker's API lacks."""
    require("podman")
    return ["podman", "--url", os.environ["DOCKER_HOST"]]


def until(condition):
    """Asking an engine costs a process, so this asks less often than `wait_until`."""
    return wait_until(condition, PATIENCE_SECONDS, pause=0.2)


class Podman:
    """Serves Docker's API, with processes, mounts and a network of its own.

    That network has no way out, and whatever the engine has started ends with it.
    """

    def __enter__(self):
        require("podman", "catatonit", "iptables", "ip", "unshare", "setpriv")
        assert os.geteuid() == 0, "starting Podman needs root; or name an engine in DOCKER_HOST"
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="podman-")))
            self.url = f"unix://{folder}/socket"
            self._serve(folder)
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            until(lambda: (folder / "socket").exists() or self._process.poll() is not None)
            assert self._process.poll() is None, "Podman did not start"
            stack.enter_context(self._health_checks())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _serve(self, folder):
        prefix = Path(shutil.which("podman")).parents[1]
        (folder / "conf").write_text(_CONTAINERS_CONF.format(folder=folder, prefix=prefix))
        (folder / "registries").touch()
        policy = folder / ".config/containers/policy.json"
        policy.parent.mkdir(parents=True)
        # The images are made here, and carry no signatures.
        policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        env = {"HOME": str(folder), "CONTAINERS_CONF": f"{folder}/conf"}
        env["PODMAN_IGNORE_CGROUPSV1_WARNING"] = "1"
        env["CONTAINERS_REGISTRIES_CONF"] = f"{folder}/registries"
        command = ["setpriv", "--pdeathsig=KILL", "unshare", "--net", "--pid", "--mount-proc"]
        command += ["--kill-child", "sh", "-ec", _SERVE, "sh", folder, self.url]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | env)

    @contextlib.contextmanager
    def _health_checks(self):
        """Podman leaves their timing to systemd. This keeps it, until a container is healthy."""
        api = docker.APIClient(self.url, timeout=PATIENCE_SECONDS)
        done = threading.Event()
        due = {}

        def check_if_due(name):
            if time.monotonic() >= due.get(name, 0):
                url = f"{api.base_url}/v4.0.0/libpod/containers/{name}"
                settings = api.get(f"{url}/json").json().get("Config", {}).get("Healthcheck", {})
                api.get(f"{url}/healthcheck")
                nanoseconds = settings.get("StartInterval") or settings.get("Interval", 0)
                due[name] = time.monotonic() + nanoseconds / 1e9

        def check():
            while not done.wait(0.25):
                # A container may be removed at any moment.
                with contextlib.suppress(OSError):
                    for each in api.containers(filters={"health": "starting", "status": "running"}):
                        check_if_due(each["Id"])

        thread = threading.Thread(target=check)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            api.close()

    @contextlib.contextmanager
    def network(self):
        """Moves this thread, and what it starts, to where the engine publishes its ports."""
        libc = ctypes.CDLL(None, use_errno=True)
        with (
            open("/proc/thread-self/ns/net") as ours,
            open(f"/proc/{self._process.pid}/ns/net") as engines,
        ):
            assert libc.setns(engines.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
            try:
                yield
            finally:
                assert libc.setns(ours.fileno(), _CLONE_NEWNET) == 0


class Container:
    def __init__(self, name):
        self.name = name

    def inspect(self):
        return json.loads(run("docker", "container", "inspect", self.name))[0]

    def exec(self, *command):
        return attempt("docker", "exec", self.name, *command)

    def output(self, *command):
        return run("docker", "exec", self.name, *command)

    def port(self, inside):
        return int(self.inspect()["NetworkSettings"]["Ports"][f"{inside}/tcp"][0]["HostPort"])

    def url(self, login="app:secret", port=5672):
        return f"amqp://{login}@127.0.0.1:{self.port(port)}/%2F"

    def http(self, port=15672):
        return f"http://127.0.0.1:{self.port(port)}"

    @property
    def log(self):
        done = attempt("docker", "logs", self.name)
        return done.stdout + done.stderr

    def is_running(self):
        return self.inspect()["State"]["Running"]

    def await_health(self):
        """By the engine's verdict on the container's health check."""

        def is_healthy():
            state = self.inspect()["State"]
            assert state["Running"], self.log
            return state["Health"]["Status"] == "healthy"

        until(is_healthy)

    def launch(self):
        run("docker", "start", self.name)
        return self

    def start(self):
        earlier = self.log.count(READY)
        self.launch()
        until(lambda: self.log.count(READY) > earlier or not self.is_running())
        assert self.is_running(), self.log
        return self

    def wait(self):
        """Returns the exit status."""
        return int(run("docker", "wait", self.name))

    def stop(self):
        run("docker", "stop", "-t", "60", self.name)
        return self.wait()

    def kill(self):
        run("docker", "kill", self.name)
        self.wait()
