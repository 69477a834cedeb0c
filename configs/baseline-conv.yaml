base: best
