"""The `bitparity` command."""

import sys

from bitparity.conformance.cli.supervisor import supervise


def main() -> None:
    sys.exit(supervise(sys.argv[1:]))
