"""The `rpb` command. Each verb has a module here, which `main.COMMANDS` lists.

That module's docstring is the verb's line of help. `FLAGS` has its flags, and `MAIN_FLAGS` names
those that `--help` shows. `run` takes the flags that have a value, calls the verb's function in
`commands`, prints, and returns the exit status. What needs JAX is imported only then, so that
`--help` and a mistyped flag do not wait.
"""
