"""Turns a loop into code, once its shapes and its device are known."""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from statefx._jaxpr import arrays
from statefx._lanes import levels, shards
from statefx._loop import serial
from statefx._loop.loop import Loop
from statefx._loop.primitive import loop_p


def _run(going: jax.Array, *operands: Any, **params: Any) -> list[Any]:
    loop = Loop(**params)
    lowering = shards.each(levels.nested(serial.in_turn, serial.alone))
    return arrays.conform_all(lowering(loop, going, operands), loop.result_avals())


loop_p.def_impl(lambda *args, **params: jax.jit(functools.partial(_run, **params))(*args))
mlir.register_lowering(loop_p, mlir.lower_fun(_run), cacheable=False)
