_target_: fusezoo.recipes.data.text.TextData
path: null # a file, folder, pattern or list; null: `url`, or without one the Python reference
field: text # of each JSONL record; null reads such files as plain text
encoding: null # null: UTF-8, UTF-16 or UTF-32, whichever the file has
url: null
sha256: null
tokenizer: char # or bpe, or a hub name, a model's folder or a tokenizer.json
vocab_size: 4096 # for bpe
batch_size: 16 # sequences per optimizer step, over all processes
val_fraction: 0.1 # the end of the text
val_tokens: 131072 # at most this many are scored, evenly spread
