"""Installed packages: makes `environment.pip` importable in the driver, and fingerprints those that code imports."""

import contextlib
import importlib.metadata
import itertools
import site
import subprocess
import sys
import sysconfig
import venv
import warnings
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock
from packaging.requirements import InvalidRequirement, Requirement

from orchestration.config.source import find_top_level, imports_in, is_library
from orchestration.data.fingerprints import cache_folder, digest, fingerprint
from orchestration.errors import InputError, SettingError, shortened

# What we run on ourselves. An upgrade of these is mentioned, and ends no experiment.
_BASIS = ("torch", "numpy", "pandas", "pyarrow", "scipy", "sklearn", "torchmetrics", "safetensors", "pydantic")
_LEFT_OUT = {*_BASIS, "ray", "mlflow", "optuna", "orchestration", "trainables", "__main__", *sys.stdlib_module_names}
VERSIONS_NOTED = (*_BASIS, "monai", "torch_geometric", "transformers")
_MOST_FILES_FOLLOWED = 100  # a larger package tends to import whatever happens to be installed

_imported: dict[str, str] = {}  # the fingerprints of packages as this process imported them
_imports: dict[str, set[str]] = {}


def provide(requirements: list[str]) -> None:
    """Installs what is missing into a cached layer over this Python, which itself is left as it is."""
    if all(map(_is_installed, requirements)):
        return
    local = [line for line in requirements if Path(line).exists()]
    stamps = list(map(fingerprint, local))
    home = cache_folder() / f"packages-{digest([sys.executable, requirements, stamps])[:16]}"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home), "platbase": str(home)}))
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not (home / "complete").exists():
            venv.create(home, symlinks=True)
            (packages / "base.pth").write_text("\n".join(site.getsitepackages()))
            command = [sys.executable, "-m", "pip", "--python", str(home), "install", "--quiet"]
            # pip takes a rebuilt wheel for installed if this Python has one of the same version.
            for arguments in [requirements, *([["--force-reinstall", "--no-deps", *local]] if local else [])]:
                done = subprocess.run([*command, *arguments], capture_output=True, text=True)
                if done.returncode:
                    raise SettingError("environment.pip", f"can't be installed:\n{shortened(done.stderr, 1500)}")
            (home / "complete").touch()
    sys.path[:] = [str(packages), *(entry for entry in sys.path if entry != str(packages))]


def fingerprints_of(names: Iterable[str], saved: Iterable[str] = ()) -> dict[str, str]:
    """A digest of each imported package, and of what the small ones import. `saved` ones are left out."""
    importlib.invalidate_caches()
    found, seen, waiting = {}, {*_LEFT_OUT, *saved}, set(names)
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        if not (spec := find_top_level(name)) or not (spec.origin or spec.submodule_search_locations):
            continue
        places = list(spec.submodule_search_locations or [str(spec.origin)])
        if not spec.origin:  # a folder without `__init__.py` may be anything, unless it was installed
            places = list(filter(is_library, places))
        if places:
            found[name] = digest(list(map(fingerprint, places)))
            _imports[name] = _imported_by(name, places)
            waiting |= _imports[name]
    return found


def forget_changed(fingerprints: dict[str, str]) -> bool:
    """Makes the next import read again the packages that have changed since the last. Returns whether any has."""
    changed = {name for name, now in fingerprints.items() if _imported.get(name, now) != now}
    while holders := {name for name in fingerprints if _imports.get(name, set()) & changed} - changed:
        changed |= holders
    for module in [module for module in sys.modules if module.partition(".")[0] in changed]:
        del sys.modules[module]
    _imported.update(fingerprints)
    return bool(changed)


def _imported_by(name: str, places: list[str]) -> set[str]:
    every = (file for place in map(Path, places) for file in (place.rglob("*.py") if place.is_dir() else [place]))
    sources = [file for file in itertools.islice(every, _MOST_FILES_FOLLOWED + 1) if file.suffix == ".py"]
    names = set()
    for file in sources if len(sources) <= _MOST_FILES_FOLLOWED else ():
        with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
            # With this name, relative imports stay inside the package at any depth.
            names |= {imported.partition(".")[0] for imported in imports_in(file.read_bytes(), f"{name}/" * 32, file)}
    return names


def _is_installed(line: str) -> bool:
    try:
        requirement = Requirement(line)
        return requirement.specifier.contains(importlib.metadata.version(requirement.name), prereleases=True)
    except InvalidRequirement, importlib.metadata.PackageNotFoundError:
        return False
