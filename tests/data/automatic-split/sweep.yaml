base: settings.yaml
arms:
  glu: {}
  lstm: {model.kind: lstm, model.kernel: 3}
match: width
rate_factors: [1]
seeds: [1]
