"""Settings shared by all tests and by the processes that they start."""

import os
import pathlib

ROOT = pathlib.Path(__file__).parent.parent

os.environ["NO_GCE_CHECK"] = "true"
# Compiling is most of the suite's time, and many tests compile the same programs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
