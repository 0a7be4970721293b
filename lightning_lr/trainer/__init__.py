"""The callback, the other ways to use a rule in a Trainer, and everything behind them."""
