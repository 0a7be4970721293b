"""The way from a validation to a plateau decision that has been carried out."""
