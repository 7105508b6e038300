"""How far a table entry has been checked against the thing that it describes."""

from enum import StrEnum


class Evidence(StrEnum):
    REAL_CODE = "matched against the real code"
    HARDWARE = "matched on hardware"
    PUBLISHED = "matched on published recordings"
    SOURCE = "read from source only"
    FAMILY = "copies no library"
    DECLARED = "declared by its user"
