"""Each step size is compiled anew, so most tests have few. `use_sizes` gives the real ones."""

import dataclasses

from langdims_jax.hardware import step_sizes
from langdims_jax.steering import recipe

REAL = {"cpu": step_sizes.CPU, "gpu": step_sizes.ACCELERATOR}
step_sizes.CPU = dataclasses.replace(step_sizes.CPU, decode=(16,), prefill=(128,), encoder=(256,))
recipe.COST_SENTENCES = 0  # its programs too are compiled only by the tests that ask for a cost
