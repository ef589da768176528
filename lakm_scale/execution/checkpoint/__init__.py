"""Save partial results, so that an interrupted fit can resume."""
