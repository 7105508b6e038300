"""What a worker sends back for one item. It travels as JSON text, so any gateway can carry it."""

import pydantic

from bitparity.reports.model.record import Environment, Result, Scope


class Message(pydantic.BaseModel, ser_json_bytes="base64", val_json_bytes="base64"):
    place: int
    result: Result
    environment: Environment | None = None
    scope: Scope | None = None
    saved_input: bytes | None = None
    # The kernel's, in the file system's own encoding.
    origin: bytes = b""
    may_go_uncompared: bool = False
