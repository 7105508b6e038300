"""The JSON Schema of `results.json`."""

import json

from bitparity.reports.model.record import SCHEMA, Record


def schema_text() -> str:
    schema = Record.model_json_schema(by_alias=True)
    schema["title"] = "bitparity results.json"
    schema["properties"]["schema"] = {"const": SCHEMA}
    schema["required"].insert(0, "schema")
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema, indent=1) + "\n"
