# The recipe of best around an LSTM, in the shape that suits it.
base: best
model: {kind: lstm, inner_width: null, depth: 1, kernel: 4, feed_forward: 2}
