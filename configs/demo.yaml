# A first model in about a minute on 2 cores, on the built-in State of the Union addresses.
data: {tokenizer: bpe, vocab_size: 4096}
model: {width: 128, depth: 4, dropout: 0, embedding_dropout: 0}
optim: {lr: 0.005}
train: {max_steps: 600, softmax_samples: 1024, valid_every: 1000, valid_tokens: 200000}
