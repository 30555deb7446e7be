"""What is kept on disk: one kind of directory, and the files of each kind of result."""
