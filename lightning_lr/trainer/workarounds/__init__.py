"""One file for each fault of Lightning that we mend. Each has a test that fails once Lightning has mended it."""
