"""The user's own source files: finding them, and importing exactly that version anywhere."""

import ast
import copy
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import pkgutil
import py_compile
import re
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from orchestration.errors import InputError, SettingError, describe, how_to_install, suggest

MAX_BYTES = 100 * 2**20
_CHECKED_BY_HASH = b"\x03"  # in the header of a file of bytecode
_PROGRAM_ENDINGS = (".py", ".sh", ".bash", ".R", ".jl", ".js", ".lua", ".pl")
_OURS = ("orchestration", "trainables")
_EXTRAS = {"monai": "imaging", "nibabel": "imaging", "torch_geometric": "graphs", "transformers": "huggingface"}


@dataclass
class Source:
    """Files by their path below an import folder, such as `nets/unet.py`."""

    folders: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    originals: dict[str, str] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)  # from a notebook or a script; Ray sends them by value

    @property
    def base(self) -> str:
        """The folder that other files of the project are named relative to."""
        return self.folders[-1] if self.folders else os.getcwd()

    def add_reference(self, key: str, reference: str, folder: Path) -> str:
        """Takes in the code behind `file.py:Name` or a dotted path. Returns a name that `resolve` imports."""
        file, _, attribute = reference.rpartition(":")
        if reference.endswith(".py"):
            raise SettingError(key, f"names a file but no class in it. Write {reference}:YourClass.")
        if file.endswith(".py"):
            reference = f"{self._add_file_folder(key, folder / Path(file).expanduser())}:{attribute}"
        if str(folder) not in self.folders:
            self.folders.append(str(folder))
        if not reference.startswith("__main__"):
            self._add_module(reference.partition(":")[0])
        return reference

    def add_command(self, words: list[str], script: str | None, folder: Path) -> None:
        """Takes in a command's script with what it imports, and any other program text that the command names."""
        self.folders.append(str(folder))
        if script and "-m" in words[1:3]:
            for module in (name := module_name(script), f"{name}.__main__"):
                self._add_module(module)
        elif script and not (folder / script).is_file():
            hint = suggest(script, [path.name for path in (folder / script).parent.glob("*.py")])
            raise SettingError("command", f"there is no file {folder / script}. {hint}")
        for place, word in enumerate(words):
            is_program = word.endswith(_PROGRAM_ENDINGS) or (place == 0 and not os.path.isabs(word) and "/" in word)
            if is_program and os.path.isfile(path := Path(os.path.abspath(folder / word))):
                if not path.is_relative_to(folder) or word.endswith(".py"):
                    self.folders[:0] = [str(path.parent)] if str(path.parent) not in self.folders else []
                self._add_file(
                    path.name if str(path.parent) in self.folders else path.relative_to(folder).as_posix(), path
                )

    def name_of(self, path: str, folder: str) -> str | None:
        """Its name in `files`, given its path from a folder."""
        whole = os.path.abspath(os.path.join(folder, path))
        return next((name for name, original in self.originals.items() if os.path.abspath(original) == whole), None)

    def mentions(self, *texts: str) -> bool:
        return any(text.encode() in content for text in texts for content in self.files.values())

    def copy_if_edited(self) -> str | None:
        """A folder with these files, if the originals have changed or aren't on this machine."""
        if all(
            Path(path).is_file() and Path(path).read_bytes() == self.files[name]
            for name, path in self.originals.items()
        ):
            return None
        if "_copy" not in vars(self):
            self._copy = self._unpack()
        return self._copy

    def add_extra(self, key: str, path: Path) -> None:
        """Takes in a file or folder that no import statement leads to."""
        if not path.exists():
            raise SettingError(key, f"there is no {path}.")
        root = next((folder for folder in self.folders if Path(folder) in [path, *path.parents]), None)
        if root is None:
            self.folders.append(root := str(path.parent))
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            name = file.relative_to(root)
            if file.is_file() and not any(part[0] == "." or part == "__pycache__" for part in name.parts):
                if file.stat().st_size + sum(map(len, self.files.values())) > MAX_BYTES:
                    raise SettingError(key, f"passes {MAX_BYTES >> 20} MiB at {file}. Name data under data:.")
                self._add_file(name.as_posix(), file)

    def follow_imports_again(self) -> None:
        """Looks for imported files again. Call this once the code has run, as it may change `sys.path`."""
        for name in [name for name in self.files if name.endswith(".py")]:
            for imported in imports_in(self.files[name], name, Path(self.originals[name])):
                self._add_module(imported)

    def imports(self) -> set[str]:
        """The top-level names of all that it imports."""
        code = {name: content for name, content in self.files.items() if name.endswith(".py")}
        return {found.partition(".")[0] for name in code for found in imports_in(code[name], name, Path(name))}

    def logs_artifacts(self) -> bool:
        return "mlflow" in self.imports() or self.mentions("log_artifact")

    def activate(self, afresh: bool = False) -> None:
        """Makes imports find these files, in place of an earlier project's or an earlier edit's."""
        global _active
        if _active and _active[0] == self and not afresh:
            return
        if _active:
            previous, folders = _active
            stale = {name.partition("/")[0].removesuffix(".py") for name in previous.files} - set(_OURS)
            for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
                del sys.modules[name]
            for folder in set(folders) & set(sys.path):
                sys.path.remove(folder)
        for name in filter(lambda name: name.endswith(".py"), self.files):
            # The caller may have imported it before its last edit.
            sys.modules.pop(module_name(name), None)
        folders = self.folders if self._originals_unchanged() else [self._unpack()]
        sys.path[:0] = folders
        importlib.invalidate_caches()
        for name in filter(lambda name: name.endswith(".py"), self.originals.values()):
            _tie_bytecode_to_contents(name)
        _active = replace(copy.deepcopy(replace(self, objects={})), objects=dict(self.objects)), folders
        _recent_objects.update(self.objects)

    def _originals_unchanged(self) -> bool:
        paths = {name: Path(original) for name, original in self.originals.items()}
        if paths.keys() != self.files.keys():  # it comes from an experiment's folder
            return False
        if not all(path.is_file() and path.read_bytes() == self.files[name] for name, path in paths.items()):
            return False
        # An editable package may have been uninstalled, or be installed on another machine only.
        tops = {module_name(name).partition(".")[0] for name in self.files if name.endswith(".py")}
        return all(PathFinder.find_spec(top, [*self.folders, *sys.path]) or _find_editable(top) for top in tops)

    def _unpack(self) -> str:
        _unpacked.append(tempfile.TemporaryDirectory(prefix="orchestration-code-"))
        for name, content in self.files.items():
            path = Path(_unpacked[-1].name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o700)  # it may be a command's program
        return _unpacked[-1].name

    def _add_file_folder(self, key: str, file: Path) -> str:
        """Makes a file importable, as part of its package if it has one. Returns its module's name."""
        if not file.is_file():
            hint = suggest(file.name, [path.name for path in file.parent.glob("*.py")])
            raise SettingError(key, f"there is no file {file}. {hint}")
        file = file.resolve()
        root = file.parent
        # Shipped examples are loaded as the loose files that `init` hands out.
        while (root / "__init__.py").exists() and root.name != "search_spaces":
            root = root.parent
        module = module_name(file.relative_to(root).as_posix())
        top = module.partition(".")[0]
        if top in (*sys.stdlib_module_names, *_OURS, "torch", "numpy", "ray", "mlflow") or "." in file.stem:
            raise SettingError(key, f"{file.name} can't be imported as '{module}'. Give the file another name.")
        self.folders.insert(0, str(root))
        return module

    def _add_module(self, dotted: str) -> None:
        """Takes in every file of the user's along a dotted name, and what those import."""
        search_path = [*self.folders, *(entry for entry in sys.path if not is_library(entry))]
        parts = dotted.split(".")
        if parts[0] in (*_OURS, *sys.stdlib_module_names):
            return
        for depth, part in enumerate(parts):
            spec = PathFinder.find_spec(part, search_path) or _find_editable(".".join(parts[: depth + 1]))
            if spec is None:
                return
            if spec.origin and spec.origin.endswith(".py"):
                suffix = "/__init__.py" if spec.submodule_search_locations else ".py"
                self._add_file("/".join(parts[: depth + 1]) + suffix, Path(spec.origin))
            own_folder = spec.submodule_search_locations if spec.origin else None
            search_path = list(own_folder or (str(Path(folder, part)) for folder in search_path))

    def _add_file(self, name: str, path: Path) -> None:
        if name in self.files:
            return
        self.files[name] = path.read_bytes()
        self.originals[name] = str(path)
        if name.endswith(".py"):
            for imported in imports_in(self.files[name], name, path):
                self._add_module(imported)


_active: tuple[Source, list[str]] | None = None
_recent_objects: dict[str, Any] = {}  # so that a model can be loaded in the process that trained it
_unpacked: list[tempfile.TemporaryDirectory[str]] = []


def shipped_trainables() -> dict[str, str]:
    return {point.name: point.value for point in importlib.metadata.entry_points(group="orchestration.trainables")}


def resolve(key: str, reference: str) -> Any:
    """The object behind `package.module.Name` or `package.module:Name`."""
    module, _, attribute = reference.rpartition(":" if ":" in reference else ".")
    hint = suggest(module.partition(".")[0] or attribute, shipped_trainables()) if key == "trainable" else ""
    forms = f"{hint} For your own, write my_file.py:MyClass or package.module.MyClass.".lstrip()
    if not (attribute.isidentifier() and all(module.split("."))) or ":" in module:
        raise SettingError(key, f"'{reference}' doesn't name a class. {forms}")
    if module == "__main__":
        return _from_main(key, attribute)
    try:
        found = importlib.import_module(module) if ":" in reference else pkgutil.resolve_name(module)
    except Exception as error:
        missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
        if extra := _EXTRAS.get(missing.partition(".")[0]):
            raise SettingError(key, how_to_install(extra)) from None
        fix = " Install what it needs, or name that in environment.pip." if missing else ""
        # The name itself leads nowhere, so a traceback would show only how we looked for it.
        is_misnamed = isinstance(error, ValueError | AttributeError) and "<module>" not in describe(error)
        if is_misnamed or f"{module}.".startswith(f"{missing}."):
            raise SettingError(key, f"No module named {module!r}. {forms}{fix}") from None
        raise SettingError(key, f"importing {module} failed.{fix}\n{describe(error)}") from None
    if not hasattr(found, attribute):
        classes = [name for name, value in vars(found).items() if callable(value)]
        raise SettingError(key, f"{module} has no '{attribute}'. {suggest(attribute, classes)}")
    return getattr(found, attribute)


def _from_main(key: str, name: str) -> Any:
    for objects in (_active[0].objects if _active else {}, vars(sys.modules["__main__"]), _recent_objects):
        if name in objects:
            return objects[name]
    raise SettingError(key, f"{name} was defined in a notebook or a script, and isn't here. Run its definition first.")


def module_name(file: str) -> str:
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _find_editable(dotted: str) -> ModuleSpec | None:
    """`pip install -e` may put nothing on `sys.path`, and bring a finder of its own."""
    for finder in sys.meta_path:
        is_editable = re.search("editable|redirecting|mesonpy", f"{finder!r} {type(finder).__module__}", re.IGNORECASE)
        if is_editable and (spec := finder.find_spec(dotted, None)) and spec.origin and not is_library(spec.origin):
            return spec
    return None


def find_top_level(name: str) -> ModuleSpec | None:
    """Where an import would find it now, whatever is imported already."""
    return PathFinder.find_spec(name) or _find_editable(name)


def _tie_bytecode_to_contents(file: str) -> None:
    """Has Python check cached bytecode by hash. Size and time can stay the same over a quick edit."""
    with suppress(OSError), open(importlib.util.cache_from_source(file), "rb") as cached:
        if cached.read(8)[4:5] != _CHECKED_BY_HASH:
            py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH, quiet=2)


def is_users_module(name: str) -> bool:
    """Whether an imported module is the user's own code, and not a library's. `__main__` is."""
    if name == "__main__" or name not in sys.modules:
        return name == "__main__"
    if name.partition(".")[0] in (*_OURS, *sys.stdlib_module_names):
        return False
    return not is_library(getattr(sys.modules[name], "__file__", None) or "site-packages")


def is_library(folder: str) -> bool:
    return folder.startswith(_library_folders()) or "site-packages" in folder


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def imports_in(code: bytes, name: str, path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(code)
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid Python: {error.msg}.") from None
    package = name.split("/")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(named := node.args[0], ast.Constant):
            function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if function in ("import_module", "__import__") and str(named.value)[:1].isidentifier():
                yield str(named.value)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)
