"""The forms in which `lax.cond` can be called."""

import statefx


def test_the_older_form_with_an_operand_for_each_branch():
    assert [statefx.cond(p, 1.0, lambda x: x + 1, 5.0, lambda x: -x) for p in (True, False)] == [2, -5]
