"""The shipped tests: `pytest --pyargs bitparity.conformance.suite`."""
