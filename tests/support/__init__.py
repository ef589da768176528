"""Oracles, data generators and servers that the tests share."""
