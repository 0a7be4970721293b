"""The state that training changes, in parts that can each be taken and restored."""
