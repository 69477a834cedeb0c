# WikiText-2 within 5 minutes on one large GPU. It is wikitext2 scaled up, and has not been tuned or run whole.
base: wikitext2
model: {width: 512, inner_width: 1024, depth: 4, dropout: 0.35, embedding_dropout: 0.35}
optim: {lr: 0.005, weight_decay: 0.5}
train: {max_epochs: 30, max_seconds: 200, batch_size: 16, softmax_samples: null}
