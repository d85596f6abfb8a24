"""Random programs under random transforms, against Python's `if` and `while` a lane at a time."""

from program_strategies import device_programs, model_programs, pure_programs, self_contained_programs
from programs import check, for_all


@for_all(pure_programs, share=0.5)
def test_pure_programs(program):
    check(program)


@for_all(model_programs, share=0.2)
def test_programs_in_models(program):
    check(program)


@for_all(self_contained_programs(), share=0.12)
def test_programs_of_narrow_types_rules_and_objects(program):
    check(program)


@for_all(device_programs(), share=0.18)
def test_programs_on_devices(program):
    check(program)
