"""Opens what earlier releases have saved. All other code knows only the present formats."""
