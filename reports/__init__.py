"""The record of a run, and its views."""

from bitparity.reports.files import read_record, write_report
from bitparity.reports.record import Record, Result

__all__ = ["Record", "Result", "read_record", "write_report"]
