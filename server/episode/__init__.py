"""An episode: its task, its conversation, its steps and its state."""
