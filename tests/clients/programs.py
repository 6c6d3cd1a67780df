"""Building and running the client programs that are written in other languages."""

import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
# The first build downloads its dependencies.
BUILD_SECONDS = 600
# These programs live for seconds, too short for the optimising compiler to pay off.
QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


def run(*command, timeout=45, **options):
    """Return what a command that must succeed printed."""
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=timeout, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(project, folder, *command, **options):
    """Build a copy of `project` in `folder`, so that versions and parallel runs share nothing."""
    outputs = shutil.ignore_patterns("node_modules", "target")
    shutil.copytree(HERE / project, folder, dirs_exist_ok=True, ignore=outputs)
    run(*command, cwd=folder, timeout=BUILD_SECONDS, **options)


def maven(project, folder, *arguments):
    env = os.environ | {"MAVEN_OPTS": " ".join([*QUICK_JVM, os.environ.get("MAVEN_OPTS", "")])}
    build(project, folder, "mvn", "--batch-mode", "--quiet", *arguments, env=env)


def build_java(project, folder, main_class, *maven_flags):
    """Return the command that starts `main_class`."""
    goals = "compile", "dependency:build-classpath"
    maven(project, folder, "-Dmdep.outputFile=classpath", *maven_flags, *goals)
    classpath = os.pathsep.join([f"{folder}/target/classes", (folder / "classpath").read_text()])
    return ["java", *QUICK_JVM, "-cp", classpath, main_class]
