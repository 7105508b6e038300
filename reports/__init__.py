"""The record of a run, and its views."""

from bitparity.reports.model.merging import merge_records
from bitparity.reports.model.record import Record, Result
from bitparity.reports.views.diff import diff_records
from bitparity.reports.views.files import read_record, write_report

__all__ = ["Record", "Result", "diff_records", "merge_records", "read_record", "write_report"]
