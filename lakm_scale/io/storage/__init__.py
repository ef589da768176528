"""One class for each storage system. To add one, write a module here and list its class in `registry.py`."""
