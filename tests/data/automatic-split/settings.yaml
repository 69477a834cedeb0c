data: {path: text.txt, tokenizer: word}
model: {width: 8, depth: 1}
optim: {lr: 0.01, warmup_steps: 3}
train: {max_steps: 10, batch_size: 8, window: 16, devices: cpu, precision: fp32, threads: 1, valid_every: 5, valid_tokens: 40}
log: {every: 5}
