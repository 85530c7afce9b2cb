"""Makes `environment.pip` importable in the driver, which has to read the user's code before workers do."""

import importlib.metadata
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement

from orchestration.data.fingerprints import cache_folder, digest
from orchestration.errors import SettingError


def provide(requirements: list[str]) -> None:
    """Installs what is missing into a cached layer over this Python, which itself is left as it is."""
    if all(map(_is_installed, requirements)):
        return
    stamps = [Path(line).stat().st_mtime_ns for line in requirements if Path(line).exists()]
    home = cache_folder() / f"packages-{digest([sys.executable, requirements, stamps])[:16]}"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home), "platbase": str(home)}))
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (home / "complete").exists():
            venv.create(home, symlinks=True)
            (packages / "base.pth").write_text("\n".join(site.getsitepackages()))
            command = [sys.executable, "-m", "pip", "--python", str(home), "install", "--quiet", *requirements]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise SettingError("environment.pip", f"can't be installed:\n{done.stderr.strip()[-1500:]}")
            (home / "complete").touch()
    if str(packages) not in sys.path:
        sys.path.insert(0, str(packages))


def _is_installed(line: str) -> bool:
    try:
        requirement = Requirement(line)
        return requirement.specifier.contains(importlib.metadata.version(requirement.name), prereleases=True)
    except InvalidRequirement, importlib.metadata.PackageNotFoundError:
        return False
