"""The forms in which `lax.cond` can be called."""

import pytest

import statefx


def test_the_older_form_with_an_operand_for_each_branch():
    assert [statefx.cond(p, 1.0, lambda x: x + 1, 5.0, lambda x: -x) for p in (True, False)] == [2, -5]


def test_operands_in_both_forms_raise_what_lax_raises():
    with pytest.raises(TypeError, match="Pass them all by position"):
        statefx.cond(True, abs, abs, 1.0, operand=1.0)
