"""Virtual environments for the other scripts, created with only the standard library and pip."""

import os
import subprocess
import sys
import venv
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from shutil import which

ROOT = Path(__file__).resolve().parents[1]
PYTHON_VERSION = (ROOT / ".python-version").read_text(encoding="utf-8").strip()

# Rerun the script with the required Python: some dependencies have no wheels for others.
if not sys.version.startswith(f"{PYTHON_VERSION}."):
    if not (python_path := which(f"python{PYTHON_VERSION}")):
        sys.exit(f"Install Python {PYTHON_VERSION}. This is Python {sys.version.split()[0]}.")
    sys.exit(subprocess.call([python_path, *sys.argv]))

import tomllib  # noqa: E402  # Pythons before 3.11 lack it.

PYPROJECT_TEXT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
# Packages are installed without bytecode. With this set, as in many containers, each process
# would compile scanpy and all that it imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def run_command(*command: object, cwd: Path | None = None) -> None:
    """Run a command, and exit with its status if it fails."""
    try:
        status = subprocess.call([str(part) for part in command], cwd=cwd)
    except KeyboardInterrupt:
        status = 130
    if status:
        sys.exit(status)


def get_python_path(directory: Path) -> Path:
    """Return the path of the interpreter of the environment in `directory`."""
    return directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install_packages(directory: Path, *requirements: object) -> Path:
    """Install into the environment in `directory`, created if missing. Return its interpreter."""
    python = get_python_path(directory)
    # Debian's Python can come with pip but without ensurepip. Its pip then installs with --python.
    has_ensurepip = find_spec("ensurepip") is not None
    if not python.with_name("pip" + python.suffix).exists():
        venv.create(directory, symlinks=os.name != "nt", with_pip=has_ensurepip)
    pip = [python, "-m", "pip"]
    if not has_ensurepip:
        pip = [sys.executable, "-m", "pip", "--python", python]
    log_path = directory / "pip.log"
    with log_path.open("wb") as output:
        command = [str(part) for part in (*pip, "install", "--no-compile", *requirements)]
        status = subprocess.call(command, stdout=output, stderr=output)
    if status:
        last_lines = log_path.read_text(errors="replace").splitlines()[-25:]
        sys.exit("\n".join([*last_lines, f"pip failed. Its full output is in {log_path}."]))
    return python


def prepare_environment(*groups: str, extra: str | None = None) -> Path:
    """Return the interpreter of an environment with this checkout and these dependency groups.

    Any group also installs all extras. Nothing is installed again until pyproject.toml changes.
    """
    directory = ROOT / f".venv-{PYTHON_VERSION}"
    pyproject = tomllib.loads(PYPROJECT_TEXT)
    all_extras = pyproject["project"]["optional-dependencies"]
    extras = [name for name in all_extras if groups or name == extra]
    requirements = [name for group in groups for name in pyproject["dependency-groups"][group]]
    digest = sha256(repr((ROOT, PYPROJECT_TEXT, extra)).encode()).hexdigest()[:16]
    marker_paths = [directory / f"installed-{group}-{digest}" for group in groups or ["project"]]
    if not (get_python_path(directory).exists() and all(path.exists() for path in marker_paths)):
        print(f"Installing into {directory}. The first time takes a few minutes.", flush=True)
        project = f"{ROOT}[{','.join(extras)}]" if extras else ROOT
        install_packages(directory, "--editable", project, *requirements)
        for path in marker_paths:
            path.touch()
    return get_python_path(directory)


if __name__ == "__main__":
    prepare_environment(*sys.argv[1:])
