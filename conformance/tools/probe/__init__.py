"""`bitparity probe`: what single instructions do, inferred from their answers alone."""
