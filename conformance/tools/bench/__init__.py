"""`bitparity bench`: kernels checked, then timed beside a device copy and their peers."""
