"""`pack/`, `unpack/` and `checkpoint/`: moving codes into a layout and back."""
