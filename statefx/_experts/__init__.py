"""`dispatch`: one function, whose index picks one of many sets of weights. It shares the rules of a conditional."""

from statefx._cond import rules
from statefx._experts import groups, lowering_rule
from statefx._experts.dispatch import Dispatch
from statefx._experts.lowerings import LOWERINGS

rules.register(Dispatch, LOWERINGS, groups.eagerly, lowering_rule.lower)
