# The shapes and batch of the benchmark against fairseq: 4 x [4,256], a full softmax, 2,048 tokens a step.
data: {tokenizer: word}
model: {width: 256, depth: 4, kernel: 4, head: full, dropout: 0.1, embedding_dropout: 0.1}
train: {batch_size: 16, window: 128, softmax_samples: null}
