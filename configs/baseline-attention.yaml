# The recipe of best around attention, in the shape that suits it.
base: best
model: {kind: attention, inner_width: null, depth: 1, kernel: 4, feed_forward: 2, long_kernel: 64}
train: {batch_size: 32, window: 128}
