"""The `Executor` interface, its implementations and their registry."""
