"""Run the kernels' tests on an emulated Arm processor. Other arguments go to pytest.

Needs Linux with qemu-user-static and micromamba, but not root: conda-forge's Python for Arm is
unpacked into .venv-aarch64, beside the aarch64 wheels of the dependencies.
"""

import os
import shutil
import sys

from environment import PYPROJECT_TEXT, PYTHON_VERSION, ROOT, install_packages, run_command

DIRECTORY = ROOT / ".venv-aarch64"
SYSTEM, WHEELS = DIRECTORY / "system", DIRECTORY / "wheels"
DEFAULT_TESTS = ["tests/core/test_packing.py", "tests/core/test_cpu_backend.py"]
#: The version of the C library, which bounds the wheels that can be used.
GLIBC_VERSION = "2.34"


def unpack_python() -> None:
    """Download Python and the libraries that wheels expect."""
    channel = ["--platform", "linux-aarch64", "--override-channels", "--channel", "conda-forge"]
    packages = [f"python={PYTHON_VERSION}", f"sysroot_linux-aarch64={GLIBC_VERSION}"]
    packages += ["libstdcxx", "libgomp"]
    run_command("micromamba", "create", "--quiet", "--yes", "--prefix", SYSTEM, *channel, *packages)


def install_wheels() -> None:
    """Install this checkout's dependencies for the emulated Python."""
    uv = install_packages(DIRECTORY / "uv", "uv").with_stem("uv")
    platform = f"aarch64-manylinux_{GLIBC_VERSION.replace('.', '_')}"
    target = ["--target", WHEELS, "--python-platform", platform, "--python-version", PYTHON_VERSION]
    run_command(uv, "pip", "install", "--quiet", *target, ROOT, "pytest", "hypothesis")


def main() -> None:
    """Prepare the directory if it is outdated, and run the tests on this checkout's source."""
    emulator = shutil.which("qemu-aarch64-static")
    if emulator is None or shutil.which("micromamba") is None:
        sys.exit("This needs qemu-user-static and micromamba.")
    marker_path = DIRECTORY / "pyproject.toml"
    if not marker_path.exists() or marker_path.read_text(encoding="utf-8") != PYPROJECT_TEXT:
        print(f"Installing into {DIRECTORY}. The first time takes a few minutes.", flush=True)
        unpack_python()
        install_wheels()
        marker_path.write_text(PYPROJECT_TEXT, encoding="utf-8")
    os.environ["PYTHONPATH"] = f"{ROOT / 'src'}:{WHEELS}"
    # LLVM would read the real processor's name and features from /proc/cpuinfo.
    os.environ |= {"NUMBA_CPU_NAME": "apple-m1", "NUMBA_CPU_FEATURES": "+neon"}
    sysroot = SYSTEM / "aarch64-conda-linux-gnu/sysroot"
    qemu = [emulator, "-cpu", "max,sve=off,pauth=off", "-L", sysroot]
    arguments = sys.argv[1:] or DEFAULT_TESTS
    run_command(*qemu, SYSTEM / "bin/python", "-m", "pytest", *arguments, cwd=ROOT)


if __name__ == "__main__":
    main()
