class UnusableInput(Exception):
    """The runs cannot be compared; the message says why, in one line."""
