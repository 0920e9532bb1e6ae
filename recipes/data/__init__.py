"""Text to train on: finding it, decoding it, tokenizing it and cutting it into windows."""
