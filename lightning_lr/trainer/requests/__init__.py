"""A scale or a cooldown that a call, a file or a deadline asks for, and that all ranks agree on."""
