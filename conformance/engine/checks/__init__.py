"""The kinds of question that are put to a kernel."""
