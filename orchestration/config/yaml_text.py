"""YAML 1.2 text to plain values and back, with the line of every key."""

import functools
import io
import json
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq, TaggedScalar
from ruamel.yaml.constructor import RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from orchestration.errors import InputError

MAX_CHARACTERS = 200_000
MAX_VALUES = 100_000  # counted with aliases expanded
MAX_DEPTH = 32


class _Constructor(RoundTripConstructor):
    def construct_whole_number(self, node: Any) -> Any:
        """007 is a name or an id. Where a setting is a number, it still counts as 7."""
        return node.value if re.fullmatch(r"0\d+", node.value) else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_whole_number)


def parse(text: str, source: str) -> tuple[Any, dict[str, int]]:
    """The value that the text holds, and a line number for each dotted key."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{source}: is longer than {MAX_CHARACTERS:,} characters. Is it an experiment file?")
    lines: dict[str, int] = {}
    values = 0

    def plain(node: Any, path: tuple[str, ...]) -> Any:
        nonlocal values
        values += 1
        if values > MAX_VALUES:
            raise InputError(f"{source}: has over {MAX_VALUES:,} values once its aliases are expanded.")
        if len(path) > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, CommentedMap | CommentedSeq):
            for key, (line, *_) in (node.lc.data or {}).items():
                lines[".".join((*path, str(key)))] = line + 1
        if isinstance(node, dict):
            return {str(key): plain(value, (*path, str(key))) for key, value in node.items()}
        if isinstance(node, list):
            return [plain(value, (*path, str(index))) for index, value in enumerate(node)]
        if isinstance(node, TaggedScalar):
            raise InputError(f"{source}: {'.'.join(path)} has the tag {node.tag}. Write the plain value.")
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        kind = next((kind for kind in (int, float) if isinstance(node, kind)), str)
        return None if node is None else kind(node)

    reader = YAML()
    reader.Constructor = _Constructor
    # Text copied from a web page is laid out with no-break spaces, which YAML takes for letters.
    text = re.sub(r"(?m)(^|(?<=[:,-]))[ \xa0]+", lambda gap: " " * len(gap[0]), text)
    try:
        return plain(reader.load(text), ()), lines
    except RecursionError:
        raise InputError(f"{source}: is nested more than {MAX_DEPTH} levels deep.") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark
        fix = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        if "'{'" in str(error.problem) and "flow" in str(error.context):
            fix = "Inside [] and {}, put quotes around a ${...}."
        start = f" {error.context} from line {error.context_mark.line + 1}:" if error.context_mark else ""
        raise InputError(
            f"{source}, line {mark.line + 1}, column {mark.column + 1}: not valid YAML:{start} "
            f"{error.problem}. {fix or 'Check the indentation, brackets, quotes and repeated keys.'}"
        ) from None
    except TypeError:
        raise InputError(f"{source}: has a section or a list in place of a key. Look for doubled braces.") from None
    except (YAMLError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML: {error}") from None


def dump(settings: dict[str, Any]) -> str:
    # A sweep's trials share most sections, and writing YAML is slow.
    return "".join(_dump_section(json.dumps({name: section})) for name, section in settings.items())


@functools.lru_cache(64)
def _dump_section(section: str) -> str:
    writer = YAML(typ="safe", pure=True)
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.width = 110
    text = io.StringIO()
    content = json.loads(section)
    writer.default_flow_style = None if isinstance(next(iter(content.values())), dict) else False
    writer.dump(content, text)
    return text.getvalue()
