"""The state that training changes: taking it, restoring it, and leaving it as it was found."""
