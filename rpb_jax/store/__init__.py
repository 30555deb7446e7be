"""What is kept on disk: one kind of directory, and the files that each kind of result puts in it."""
