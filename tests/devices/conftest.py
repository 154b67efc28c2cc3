"""These tests need eight devices, which JAX fixes at start-up.

`tests/test_devices.py` runs them in a process of their own. To run them directly, set
`JAX_NUM_CPU_DEVICES=8`.
"""

import jax

collect_ignore_glob = ["test_*.py"] if jax.device_count() < 8 else []
