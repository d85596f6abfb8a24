"""Random programs under random transforms, against Python's `if` and `while` a lane at a time."""

from programs import check, for_all, model_programs, pure_programs


@for_all(pure_programs, share=0.7)
def test_pure_programs(program):
    check(program)


@for_all(model_programs, share=0.3)
def test_programs_in_models(program):
    check(program)
