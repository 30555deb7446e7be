"""Run and stream directories: their files, and how they are written, resumed and checked."""
