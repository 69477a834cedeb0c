"""All that is stored: model folders, run folders, checkpoints, sweep folders, and their older formats."""
