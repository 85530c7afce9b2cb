"""`orchestrate init train.py`: a first experiment file for an existing script or function. Its code isn't run."""

import ast
import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestration.config import keys, yaml_text
from orchestration.config.document import read_yaml
from orchestration.config.experiment import known_mode
from orchestration.errors import InputError, suggest

_RATE = re.compile(r"(.*[._])?(lr|learning_rate)")
_METRIC_NAME = re.compile(r"^[\w/]+$|[\w/]+(?= ?= ?(?:$|[%{]))")  # a whole text, or just before a printed value
_UNKNOWN = None


def starter_for(reference: str) -> tuple[str, str]:
    """The file's name and its text."""
    file, _, function_name = reference.partition(".py:")
    path = Path(f"{file}.py" if function_name else reference)
    try:
        tree = ast.parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid Python: {error.msg}.") from None
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if function_name and function_name not in functions:
        raise InputError(f"{path} has no function '{function_name}'. {suggest(function_name, functions)}")
    is_script = any(not isinstance(node, _DEFINITIONS) for node in tree.body[1:])
    if not (function_name or is_script):
        function_name = next((name for name in functions if re.search("train|objective|main|run", name)), "")

    if function_name:
        settings: dict[str, Any] = {"trainable": f"{path}:{function_name}"}
        params = _function_params(functions[function_name])
    else:
        arguments = dict(_hydra_arguments(tree, path)) or dict(_argparse_arguments(tree))
        params = {key: default for key, (_, default) in arguments.items() if key != "seed"}
        words = [
            template.format("${seed}" if key == "seed" else f"${{params.{key}}}")
            for key, (template, _) in arguments.items()
        ]
        settings = {"command": " ".join(["python", shlex.quote(str(path)), *words])}
    rate = next((key for key in params if _RATE.fullmatch(key)), None)
    if rate:
        params[rate] = params[rate] or 1e-3
    text = yaml_text.dump(settings | {"params": keys.with_values({}, params)})
    if unknown := [key for key, value in params.items() if value is _UNKNOWN]:
        text += f"# Give these their values: {', '.join(unknown)}\n"
    text += "# The name that your code returns, yields or prints, as in loss=0.31.\n"
    text += yaml_text.dump({"objective": {"metric": _likely_objective(tree)}})
    if rate:
        bounds = [float(f"{params[rate] * factor:.2g}") for factor in (0.1, 10)]
        text += yaml_text.dump({"search": {"budget": 16, "space": {f"params.{rate}": {"loguniform": bounds}}}})
    else:
        text += "# search: {budget: 16, space: {params.lr: {loguniform: [1e-4, 1e-1]}}}\n"
    return f"{path.stem}.yaml", text


_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


def _literal(node: ast.expr | None) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node) if node else _UNKNOWN
    return _UNKNOWN


def _calls(tree: ast.AST, name: str) -> Iterator[ast.Call]:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(name))
    return iter(sorted(calls, key=lambda call: call.lineno))


def _keywords(call: ast.Call) -> dict[str | None, Any]:
    return {keyword.arg: _literal(keyword.value) for keyword in call.keywords}


def _argparse_arguments(tree: ast.AST) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Those that take one value, and are numbers or have to be given. Each has a template for its words."""
    for call in _calls(tree, ".add_argument"):
        flags, options = [flag for flag in map(_literal, call.args) if isinstance(flag, str)], _keywords(call)
        if not flags or "action" in options or "nargs" in options:
            continue
        flag, default = max(flags, key=len), options.get("default")
        is_optional = flag.startswith("-") and not options.get("required")
        if type(default) in (int, float) or not is_optional:
            yield flag.lstrip("-").replace("-", "_"), (f"{flag} {{}}" if flag.startswith("-") else "{}", default)


def _hydra_arguments(tree: ast.AST, script: Path) -> Iterator[tuple[str, tuple[str, Any]]]:
    for options in map(_keywords, _calls(tree, "hydra.main")):
        name = f"{str(options.get('config_name')).removesuffix('.yaml')}.yaml"
        if (file := script.parent / (options.get("config_path") or "") / name).is_file():
            values = read_yaml(file)[0] or {}
            chosen = [pair for entry in values.pop("defaults", ()) if isinstance(entry, dict) for pair in entry.items()]
            parts = {group: file.parent / str(group) / f"{option}.yaml" for group, option in chosen}
            groups = {group.replace("/", "."): read_yaml(part)[0] for group, part in parts.items() if part.is_file()}
            for key, default in (keys.flatten(groups) | keys.flatten(values)).items():
                if type(default) in (int, float) and not key.startswith("hydra."):
                    yield key, (f"{key}={{}}", default)


def _function_params(function: ast.FunctionDef) -> dict[str, Any]:
    """The keys that it reads from its dict, or else its keywords."""
    names, defaults = [argument.arg for argument in function.args.args], function.args.defaults
    found: dict[str, Any] = {}
    for node in ast.walk(function) if names else ():
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) == names[0]:
            found.setdefault(_literal(node.slice), _UNKNOWN)
    for call in _calls(function, f"{names[0]}.get") if names else ():
        found[_literal(call.args[0])] = _literal(call.args[1]) if call.args[1:] else _UNKNOWN
    found = {key: default for key, default in found.items() if isinstance(key, str)}
    return found or dict.fromkeys(names) | dict(zip(names[::-1], map(_literal, defaults[::-1]), strict=False))


def _likely_objective(tree: ast.AST) -> str:
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    names = [name for text in texts for name in _METRIC_NAME.findall(text) if known_mode(name)]
    names += ["eval_loss"] if any(_calls(tree, "TransformersCallback")) else []
    names = [name for name in names if not name.startswith("test")]
    return min(names, key=lambda name: (not name.startswith(("val", "eval", "dev")), "train" in name), default="loss")
