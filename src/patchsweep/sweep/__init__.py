"""Plan tiles and methods, then run the plan."""
