"""Find and correct the rows whose given label is probably wrong. `corrector.py` outlines the method."""
