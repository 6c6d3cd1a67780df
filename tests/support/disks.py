"""Small file systems of a test's own. Mounting them takes root."""

import contextlib
import errno
import subprocess


def _run(*command):
    subprocess.run(command, check=True, capture_output=True)


@contextlib.contextmanager
def _mounted(folder, *how):
    folder.mkdir(parents=True, exist_ok=True)
    _run("mount", *how, folder)
    try:
        yield folder
    finally:
        _run("umount", "--lazy", folder)


def small_disk(folder, mebibytes):
    return _mounted(folder, "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs")


def freezable_disk(folder, mebibytes):
    folder.mkdir(parents=True, exist_ok=True)
    image = folder.with_suffix(".image")
    _run("mkfs.ext4", "-q", "-m", "0", image, f"{mebibytes}M")
    return _mounted(folder, "-o", "loop", image)


@contextlib.contextmanager
def frozen(folder):
    """Every write to the file system that is mounted there waits."""
    assert folder.is_mount()
    _run("fsfreeze", "--freeze", folder)
    try:
        yield
    finally:
        _run("fsfreeze", "--unfreeze", folder)


@contextlib.contextmanager
def filled(folder):
    assert folder.is_mount()
    with open(folder / "filler", "wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
    yield
    (folder / "filler").unlink()
