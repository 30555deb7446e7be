"""The `rpb` command. A command's module imports the library only when it runs: help is quick."""
