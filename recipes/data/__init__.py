"""Text to train on: finding it, decoding it and cutting it into windows."""
