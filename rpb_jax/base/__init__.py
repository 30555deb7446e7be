"""What every layer needs: errors, checks of arguments, files, PyTrees and compiling."""
