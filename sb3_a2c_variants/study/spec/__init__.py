"""What a study asks for: its settings, and the cells that they expand to. Nothing here imports torch."""
