"""Nearest-center search: one `CenterIndex` for each strategy."""
