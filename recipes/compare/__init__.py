"""Where release 0.1.0 had `fusezoo.compare`. Its installed script and `python -m` come here."""
