"""The terms that every other folder uses: contracts, signatures, kernels and options."""
