"""What is done with a model's weights: perplexity, gradient diagnostics, scoring and generation."""
