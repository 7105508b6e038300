"""The parts of `mutants.py` and `unseen_faults.py`."""
