"""Training on Lightning. `launch.launch` is the way in."""
