"""A JSON Schema of the experiment file, for editors. `python -m orchestration.config.schema` rewrites the shipped one.

It may accept what `orchestrate check` refuses, but should never flag a file that runs.
"""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from orchestration.config.experiment import Experiment
from orchestration.config.source import resolve, shipped_trainables

SCHEMA_FILE = Path(__file__).with_name("orchestration.schema.json")
_SHORT_FORMS = ["string", "number", "boolean", "array", "null"]


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        """A "before" validator accepts a short form, as in `optimizer: Adam`, so the schema has to as well."""
        full = super().function_before_schema(schema)
        return (
            full | {"type": ["object", *_SHORT_FORMS]}
            if "properties" in full
            else {"anyOf": [full, {"type": _SHORT_FORMS}]}
        )

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """A number or a truth value may be written as a `${...}` reference."""
        found = super().generate_inner(schema)
        is_scalar = schema.get("type") in ("int", "float", "bool", "literal", "list")
        return {"anyOf": [found, {"type": "string", "pattern": r"\$\{"}]} if is_scalar else found

    def function_plain_schema(self, schema: Any) -> JsonSchemaValue:
        return {}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return {"type": ["string", "number"]}

    def field_is_required(self, field: Any, total: bool) -> bool:
        return False  # an override or the search may give it

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def experiment_schema() -> str:
    references = {name: path for name, path in sorted(shipped_trainables().items()) if path.startswith("trainables.")}
    trainables = {name: resolve("trainable", path) for name, path in references.items()}
    models = [Experiment, *(model for trainable in trainables.values() for model in (trainable.Data, trainable.Model))]
    links, schema = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/definitions/{model}", schema_generator=_AsWritten
    )

    def or_empty(section: Any) -> dict[str, Any]:
        return {"anyOf": [section, {"type": "null"}]}

    definitions = schema["$defs"]
    keys = {name: or_empty(key) for name, key in definitions.pop("Experiment")["properties"].items()}
    keys["trainable"] = {"anyOf": [{"enum": list(trainables)}, {"type": "string"}]}
    keys["extends"] = {"type": ["string", "array"]}
    whole = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An experiment file of orchestration",
        "type": "object",
        "properties": keys,
        "additionalProperties": False,
        "anyOf": [{"required": [name]} for name in ("trainable", "command", "extends")],
        "allOf": [
            {
                "if": {"properties": {"trainable": {"const": name}}, "required": ["trainable"]},
                "then": {
                    "properties": {
                        "data": or_empty(links[trainable.Data, "validation"]),
                        "model": or_empty(links[trainable.Model, "validation"]),
                    }
                },
            }
            for name, trainable in trainables.items()
        ],
        "definitions": definitions,
    }
    return json.dumps(whole, indent=1) + "\n"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(experiment_schema(), "utf-8")
