"""One module for each wire protocol. `interface.py` says what a protocol has to provide."""
