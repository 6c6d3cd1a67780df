"""Runs a compose file beside whatever else the engine and the machine are running."""

import json
import os
import shutil
from pathlib import Path

from tests.image import stand_ins
from tests.image.engine import IMAGE, Container, attempt, run
from tests.support.sockets import free_port


def _program():
    return ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]


class Project:
    """The file as Compose reads it, but with its own names, stand-in images and free ports."""

    def __init__(self, path, name, folder, build_arguments, variables):
        reading = [*_program(), "--file", path, "--project-name", name, "config", "--format=json"]
        model = json.loads(run(*reading, env=os.environ | variables))
        self.services = model["services"]
        for service in self.services.values():
            if "image" in service:
                # No image has this tag yet, so Compose must build it, as for a new user.
                ours = f"localhost/{name}" if self._builds() else IMAGE
                images = {"leveret": ours, "postgres": stand_ins.POSTGRES}
                service["image"] = images[service["image"].partition(":")[0]]
            if "build" in service:
                service["build"]["args"] = build_arguments
            for port in service.get("ports", []):
                assert port["host_ip"] == "127.0.0.1"
                port["published"] = str(free_port())
        self._model = model
        self._file = Path(folder, f"{name}.json")

    def _builds(self):
        return any("build" in service for service in self.services.values())

    def _line(self, *arguments):
        self._file.write_text(json.dumps(self._model))
        return [*_program(), "--file", self._file, *arguments]

    def __call__(self, *arguments):
        return run(*self._line(*arguments))

    def up(self):
        self("up", "--wait", "--wait-timeout=300")

    def container(self, service):
        return Container(self("ps", "--all", "--quiet", service))

    def remove(self):
        print(attempt(*self._line("logs")).stdout)  # pytest shows it if the test fails.
        attempt(*self._line("kill"))
        self("down", "--volumes", "--remove-orphans")
