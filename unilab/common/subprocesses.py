"""Runs one of unilab's modules in a process of its own, so that a crash there is only an error here."""

import os
import signal
import subprocess
import sys
from pathlib import Path


class ChildError(OSError):
    """Holds the child's last words."""


def module_command(module: str, *arguments: str, **variables: str) -> tuple[list[str], dict[str, str]]:
    """The command, and its environment."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    return [sys.executable, "-P", "-m", module, *arguments], os.environ | variables | {"PYTHONPATH": paths}


def run_module(module: str, *arguments: str, timeout: float | None = None, **variables: str) -> str:
    """Its standard output. `variables` are added to its environment."""
    command, environment = module_command(module, *arguments, **variables)
    try:
        child = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            errors="replace",
            timeout=timeout,
            start_new_session=True,  # Ctrl-C asks training to save, and must not kill a clip first
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ChildError(f"it gave no answer in {timeout} s") from None
    last = child.stderr.strip().rpartition("\n")[2]
    if child.returncode < 0:
        raise ChildError(f"it crashed with {signal.Signals(-child.returncode).name}. {last}".strip())
    if child.returncode:
        raise ChildError(last or f"exit status {child.returncode}")
    return child.stdout
