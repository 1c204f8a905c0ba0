"""The studies that `a2c-variants ablate NAME` runs, with their own tasks and measures."""
