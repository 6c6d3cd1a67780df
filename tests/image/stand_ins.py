"""Images in place of those from a registry, made of Debian's packages."""

import os
import platform
import re
import shutil
import sys
import tempfile
from pathlib import Path

from tests.image.engine import IMAGE, REPOSITORY, require, run

PYTHON = f"{IMAGE}-python"
POSTGRES = f"{IMAGE}-postgres"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "leveret"
_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"

# The wheels are at hand, so that the builds need no network.
_PYTHON_FILE = """
FROM {debian}
COPY wheels /wheels
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
"""
_POSTGRES_FILE = """
FROM {debian}
COPY root /
RUN useradd --system postgres && install -d -o postgres /var/lib/postgresql/data /run/postgresql
ENV PATH={programs}:{path} PGDATA=/var/lib/postgresql/data LD_LIBRARY_PATH=/opt/lib
USER postgres
STOPSIGNAL SIGINT
CMD ["sh", "-e", "/start"]
"""
_POSTGRES_START = """
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    echo "$POSTGRES_PASSWORD" >/tmp/password
    initdb --no-sync --username "$POSTGRES_USER" --pwfile /tmp/password --auth scram-sha-256
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
fi
exec postgres -c 'listen_addresses=*'
"""


def make(wheel):
    debian = f"{IMAGE}-debian"
    run("docker", "import", f"--change=ENV PATH={_PATH}", _debian_archive(), f"{debian}:latest")
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--dest", f"{folder}/wheels"]
        pip += ["--constraint", REPOSITORY / "constraints.txt"]
        run(*pip, f"{wheel}[cluster,logins]", "pika", "pytest", "requests")
        _build(PYTHON, folder, _PYTHON_FILE.format(debian=debian))
    with tempfile.TemporaryDirectory() as folder:
        programs = _copy_postgres(Path(folder, "root"))
        text = _POSTGRES_FILE.format(debian=debian, programs=programs, path=_PATH)
        _build(POSTGRES, folder, text)


def _build(tag, folder, dockerfile):
    Path(folder, "Dockerfile").write_text(dockerfile)
    run("docker", "build", "--tag", tag, folder)


def _debian_archive():
    """This machine's release, so that its wheel and its PostgreSQL fit."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    archive = _CACHE / f"debian-{suite}.tar"
    if not archive.exists():
        require("debootstrap")
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            root = f"{folder}/root"
            # What debootstrap mounts must not outlive it.
            debootstrap = ["unshare", "--mount", "debootstrap", "--variant=minbase"]
            run(*debootstrap, "--include=python3-venv", suite, root)
            unneeded = [
                "dev/*",
                "var/cache/apt",
                "var/lib/apt",
                "usr/share/doc",
                "usr/share/locale",
            ]
            excluded = [f"--exclude=./{each}" for each in unneeded]
            run("tar", "-cf", f"{folder}/tar", "-C", root, *excluded, ".")
            os.replace(f"{folder}/tar", archive)
    return archive


def _copy_postgres(root):
    """Returns the folder of the programs."""
    servers = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    assert servers, "install postgresql"
    home = servers[-1].parents[1]
    for folder in home, Path("/usr/share/postgresql", home.name):
        without_jit = shutil.ignore_patterns("bitcode", "llvmjit*", "man")
        shutil.copytree(folder, root / folder.relative_to("/"), ignore=without_jit)
    (root / "opt/lib").mkdir(parents=True)
    needed = run("ldd", *(home / "bin" / name for name in ("postgres", "initdb", "pg_isready")))
    for library in set(re.findall(r"=> (/\S+)", needed)):
        # The C library must be the one that belongs to the image's loader.
        if not re.search(r"/lib(c|m|resolv)\.so", library):
            shutil.copy(library, root / "opt/lib")
    (root / "start").write_text(_POSTGRES_START)
    return home / "bin"
