# The recipe of best around the paper's convolution, in the shape that suits it.
base: best
model: {kind: conv, inner_width: null, depth: 2, kernel: 3, feed_forward: 1}
