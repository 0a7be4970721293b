"""Previews and explanations. Nothing here is imported until it is asked for."""
