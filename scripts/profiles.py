"""Lock and install the two profiles: `cuda` (which also serves CPUs) and `rocm`. Needs only Python and uv."""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROFILES = {
    "cuda": ("pyproject.toml", "uv.lock", ".venv"),
    "rocm": ("pyproject.rocm.toml", "uv.rocm.lock", ".venv-rocm"),
}


def without_hosts(lock: str) -> str:
    """A lock that pins the same versions and hashes but names no index, so that it works behind any mirror."""
    lock = re.sub(r'registry = "[^"]*"', 'registry = "index"', lock)
    lock = re.sub(r'(sdist = \{ )url = "[^"]*", ', r"\1", lock)
    lock = re.sub(r'\{ url = "[^"]*/([^"/]*)"', r'{ filename = "\1"', lock)
    return re.sub(r"\n\[package\.metadata[^\]]*\]\n(?:.+\n)*", "", lock)


def lock(upgrade: bool) -> None:
    """Lock `cuda`, then start `rocm` from that lock, so that what they share has the same versions."""
    for profile, (_, lock_name, _) in PROFILES.items():
        with _scratch_project(profile, lock_name="uv.lock") as folder:
            _uv("lock", *(["--upgrade"] if upgrade and profile == "cuda" else []), cwd=folder)
            (ROOT / lock_name).write_text(without_hosts((folder / "uv.lock").read_text("utf-8")), "utf-8")


def install(profile: str, venv: Path | None, torch: str | None) -> None:
    """Install exactly the locked files, each checked against its hash, and this checkout as an editable package."""
    project, lock_name, default_venv = PROFILES[profile]
    venv = (venv or ROOT / default_venv).resolve()
    target = ("--python", str(venv), "--compile-bytecode")
    with _scratch_project(profile, lock_name) as folder:
        _uv("export", "--quiet", "--frozen", "--no-emit-project", "--output-file", "requirements.txt", cwd=folder)
        _uv("venv", "--allow-existing", str(venv), cwd=folder)
        _uv("pip", "sync", *target, "--require-hashes", "requirements.txt", cwd=folder)
    if profile == "rocm":
        pin = tomllib.loads((ROOT / project).read_text("utf-8"))["tool"]["unilab"]
        _uv("pip", "install", *target, *([torch] if torch else [pin["torch"], "--torch-backend", pin["torch-backend"]]))
    _uv("pip", "install", *target, "--no-deps", "--editable", str(ROOT))
    print(f"Installed. Train with: {venv / ('Scripts' if os.name == 'nt' else 'bin') / 'unilab'} train")


@contextlib.contextmanager
def _scratch_project(profile: str, lock_name: str) -> Iterator[Path]:
    """uv reads only files named pyproject.toml and uv.lock, and must not rewrite the tracked ones."""
    with tempfile.TemporaryDirectory() as name:
        shutil.copyfile(ROOT / PROFILES[profile][0], Path(name, "pyproject.toml"))
        shutil.copyfile(ROOT / lock_name, Path(name, "uv.lock"))
        yield Path(name)


def _uv(*args: str, cwd: Path | None = None) -> None:
    if not shutil.which("uv"):
        sys.exit("error: uv is not on the PATH. Install it with: pip install uv")
    if status := subprocess.run(["uv", *args], cwd=cwd, check=False).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    installer = commands.add_parser("install", help=install.__doc__)
    installer.add_argument("profile", choices=PROFILES)
    installer.add_argument("--venv", type=Path, help="where to install; .venv or .venv-rocm by default")
    installer.add_argument("--torch", help="for rocm: another torch to install, as a requirement or a wheel's path")
    commands.add_parser("lock", help=lock.__doc__).add_argument("--upgrade", action="store_true")
    commands.add_parser("clean", help="The git filter: copy a lock from stdin to stdout without its hosts.")
    args = parser.parse_args()
    if args.command == "install":
        if args.torch and args.profile != "rocm":
            parser.error("--torch is for the rocm profile; the cuda profile's torch is locked")
        install(args.profile, args.venv, args.torch)
    elif args.command == "lock":
        lock(args.upgrade)
    else:
        sys.stdout.buffer.write(without_hosts(sys.stdin.buffer.read().decode()).encode())


if __name__ == "__main__":
    main()
