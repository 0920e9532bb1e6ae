path: null # null: the file at `url`, or without one the Python language reference
encoding: null # null: UTF-8, UTF-16 or UTF-32, whichever the file has
url: null
sha256: null
batch_size: 16 # sequences per optimizer step, over all processes
val_fraction: 0.1 # the end of the text
val_tokens: 131072 # at most this many are scored, evenly spread
