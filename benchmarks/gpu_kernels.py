"""`bitparity bench --target cuda`, with the same options."""

import sys

from bitparity.conformance.cli import main

if __name__ == "__main__":
    sys.argv[1:1] = ["bench", "--target", "cuda"]
    main()
