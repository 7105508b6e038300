"""`scale/`: the rules that choose one scale for a whole tensor."""
