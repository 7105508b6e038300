"""The cause of a failure against a torch function, as an edit of its graph."""
