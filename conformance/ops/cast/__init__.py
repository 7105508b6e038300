"""`cast/` and `decode/`: values to codes and back, one by one."""
