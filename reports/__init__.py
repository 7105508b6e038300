"""The record of a run, and its views."""

from bitparity.reports.diff import diff_records
from bitparity.reports.files import read_record, write_report
from bitparity.reports.merging import merge_records
from bitparity.reports.record import Record, Result

__all__ = ["Record", "Result", "diff_records", "merge_records", "read_record", "write_report"]
