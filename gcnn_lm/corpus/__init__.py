"""Documents in; a tokenizer and token files out. Nothing here imports torch."""
