"""The language model in plain torch. Activations are (batch, time, channels) throughout."""
