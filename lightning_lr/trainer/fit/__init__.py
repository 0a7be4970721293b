"""One call of `fit`: where the loop stands, how long the run is, its rules, its logs and its end."""
