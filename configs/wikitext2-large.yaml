# WikiText-2 within 5 minutes on one large GPU. It is wikitext2 scaled up, and has not been tuned or run whole.
base: wikitext2
model: {width: 512, depth: 6, dropout: 0.3, embedding_dropout: 0.25}
optim: {lr: 0.002, weight_decay: 0.3}
train: {max_epochs: 40, max_seconds: 200, batch_size: 16, softmax_samples: null}
