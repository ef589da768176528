"""The loops of large-k training: bisection, candidate lists, row moves and merges."""
