"""Random programs under random transforms, against Python's `if` and `while` a lane at a time."""

import jax
import pytest
from program_draws import beside_a_tensor_axis, draw, seeds
from programs import check


@pytest.mark.parametrize("seed", seeds())
def test_random_program(seed):
    program = draw(seed)
    print(program)  # Shown on a failure. Paste it into `check`, and cut it down.
    check(program)
    if seed % 200 == 199:  # A long run would fill the memory.
        jax.clear_caches()


@pytest.mark.parametrize("seed", seeds(share=0.2))
def test_random_program_beside_a_tensor_axis(seed):
    print(program := draw(seed, beside_a_tensor_axis))
    check(program)


# Programs that once found a fault, by what is special in them.
FOUND = {
    "a constant with no mesh beside an explicit axis": [30023, 30107, 30167],
    "a write to a buffer that the compiler splits": [60083],
    "a masked write to a buffer that devices share": [100563],
    "a saved flag that is typed with automatic axes": [202739],
    "a branch that costs a GPU nothing": [204637],
}


@pytest.mark.parametrize("seed", [seed for seeds in FOUND.values() for seed in seeds])
def test_a_program_that_found_a_fault(seed):
    check(draw(seed))
