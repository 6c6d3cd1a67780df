"""Builds and runs images with buildah, which needs root but neither an engine nor a registry."""

import json
import os
import platform
import shutil
import signal
import ssl
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import READY
from tests.support.waiting import wait_until

REPOSITORY = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "leveret/images"
BUILDAH = ["buildah", "--storage-driver=vfs", f"--root={CACHE}/store", f"--runroot={CACHE}/run"]
BASE = "localhost/leveret-base"
_DEBIAN_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    return done.stdout.strip()


def buildah(*arguments):
    return run(*BUILDAH, *arguments)


def has_image(name):
    return f"{name}:latest" in buildah("images", "--format={{.Name}}:{{.Tag}}").split()


def make_base():
    """Stands in for python:slim: a minimal Debian with Python and its headers, but no compiler."""
    for tool in ("buildah", "debootstrap", "ip"):
        assert shutil.which(tool), "run: apt-get install buildah debootstrap iproute2"
    assert os.geteuid() == 0, "debootstrap and network namespaces need root"
    if has_image(BASE):
        return
    system = platform.freedesktop_os_release()
    suite = system["VERSION_CODENAME"] if system["ID"] == "debian" else "stable"
    container = buildah("from", "scratch")
    try:
        root = Path(buildah("mount", container))
        packages = "--include=python3,python3-venv,libpython3-dev,ca-certificates"
        run("debootstrap", "--variant=minbase", packages, suite, root)
        for unneeded in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
            shutil.rmtree(root / unneeded)
            (root / unneeded).mkdir()
        # So that pip trusts whatever this machine does, such as a company's proxy.
        shutil.copy(
            ssl.get_default_verify_paths().cafile or _DEBIAN_BUNDLE, root / "etc/pip-ca.pem"
        )
        (root / "etc/pip.conf").write_text("[global]\ncert = /etc/pip-ca.pem\n")
        path = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
        buildah("config", f"--env=PATH={path}", container)
        buildah("commit", "--format=docker", container, BASE)
    finally:
        buildah("rm", container)


class Image:
    """A built Dockerfile, and one copy of its files that all its containers run on."""

    def __init__(self, name, dockerfile, context):
        self.name = f"localhost/{name}"
        if not (os.environ.get("LEVERET_REUSE_IMAGES") and has_image(self.name)):
            # The OCI format has no HEALTHCHECK.
            options = ["--isolation=chroot", "--format=docker", "--pull-never"]
            options += [f"--build-arg=BASE={BASE}", f"--file={dockerfile}", f"--tag={self.name}"]
            run("nice", *BUILDAH, "build", *options, context)
            buildah("rmi", "--prune")
        self.config = json.loads(buildah("inspect", "--type=image", self.name))["Docker"]["config"]
        self.working_copy = buildah("from", "--pull-never", self.name)
        self.root = Path(buildah("mount", self.working_copy))
        # buildah would mount a folder of its own there, over or under the one that a test gives.
        for inside in self.config["Volumes"] or []:
            buildah("config", f"--volume={inside}-", self.working_copy)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        buildah("rm", self.working_copy)


class Container:
    """What `docker run` does with an image: its entrypoint, user and variables, and mounts.

    `volumes` maps a path inside to a folder. `files` are put in /etc/rabbitmq.
    """

    def __init__(self, image, folder, *, env=None, command=None, user=None, volumes=(), files=()):
        self.image = image
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.command = [*(image.config["Entrypoint"] or []), *(command or image.config["Cmd"])]
        self.volumes = dict(volumes)
        for inside in [*(image.config["Volumes"] or []), *(["/etc/rabbitmq"] if files else [])]:
            if inside not in self.volumes:
                self.volumes[inside] = self.new_volume(inside)
        for name, text in dict(files).items():
            (self.volumes["/etc/rabbitmq"] / name).write_text(text)
        self.options = [f"--env={name}={value}" for name, value in (env or {}).items()]
        self.options += [f"--volume={out}:{inside}" for inside, out in sorted(self.volumes.items())]
        self.options += [f"--user={user}"] if user else []
        self.process = None

    def new_volume(self, inside):
        """Docker fills a new volume with what the image has there."""
        volume = self.folder / inside.replace("/", "_")
        run("cp", "-a", f"{self.image.root}{inside}", volume)
        return volume

    def _line(self, command):
        container = self.image.working_copy
        return [*BUILDAH, "run", "--isolation=chroot", *self.options, container, "--", *command]

    def exec(self, *command):
        return subprocess.run(
            self._line(command), stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def output(self, *command):
        done = self.exec(*command)
        assert done.returncode == 0, (command, done.stdout, done.stderr)
        return done.stdout

    def is_healthy(self):
        kind, *command = self.image.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        done = self.exec(*command)
        print(done.stdout, done.stderr)  # pytest shows it if the test fails.
        return done.returncode == 0

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def launch(self):
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                self._line(self.command), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def start(self):
        self.launch()
        wait_until(lambda: READY in self.log or self.process.poll() is not None, timeout=60)
        assert READY in self.log, self.log
        return self

    def _descendants(self, pid):
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield child
                yield from self._descendants(child)

    def main_pid(self):
        """The process that Docker would make PID 1: the first one that is not buildah's."""
        return next(
            pid
            for pid in self._descendants(self.process.pid)
            if b"buildah" not in Path(f"/proc/{pid}/cmdline").read_bytes()
        )

    def stop(self):
        """As `docker stop`. Returns the exit status."""
        os.kill(self.main_pid(), signal.Signals[self.image.config["StopSignal"]])
        return self.process.wait(timeout=10)

    def kill(self):
        if self.process and self.process.poll() is None:
            os.kill(list(self._descendants(self.process.pid))[-1], signal.SIGKILL)
            self.process.wait(timeout=30)
