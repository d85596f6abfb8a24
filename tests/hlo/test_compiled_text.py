"""The forms that copies take in the text of GPUs and TPUs, written out here since the tests have neither."""

import pytest

from statefx._hlo import copies as finder
from statefx._hlo.copies import CompiledCopy
from statefx._hlo.program import parsed


def copies(text, *args, **options):
    return finder.copies(parsed(text), *args, **options)


M = "f32[1024,512]{1,0}"
TILED = "f32[1024,512]{1,0:T(8,128)}"
FAST = "f32[1024,512]{1,0:T(8,128)S(1)}"
COPY = CompiledCopy("memory", "f32[1024,512]", 2 << 20, "copy", True)


def program(entry, helper="", kind=M):
    lines = ["HloModule jit_step, input_output_alias={ {}: (0, {}, may-alias) }"]
    if helper:
        lines += [f"%helper (p: {M}) -> {M} {{", *(f"  {line.strip()}" for line in helper.split(";")), "}"]
    lines += [f"ENTRY %main (m: {M}) -> {M} {{", f'  %m = {kind} parameter(0), metadata={{op_name="memory"}}']
    return "\n".join([*lines, *(f"  {line.strip()}" for line in entry.split(";")), "}"])


FORMS = {
    "asynchronous": program(f"%s = ({M}, {M}, u32[]) copy-start(%m); ROOT %d = {M} copy-done(%s)"),
    "tiled, with typed operands": program(
        f"%s = ({TILED}, {TILED}, u32[]{{:S(2)}}) copy-start({TILED} %m);"
        f"ROOT %d = {TILED} copy-done(({TILED}, {TILED}, u32[]{{:S(2)}}) %s)",
        kind=TILED,
    ),
    "wrapped": program(
        f'ROOT %f = {M} fusion(%m), kind=kLoop, calls=%helper, backend_config={{"wait_on":[]}}',
        f"%p = {M} parameter(0); ROOT %c = {M} copy(%p)",
    ),
    "among the results of a fusion": program(
        f"%f = ({M}, {M}) fusion(%m), kind=kLoop, calls=%helper; ROOT %g = {M} get-tuple-element(%f), index=0",
        f"%p = {M} parameter(0); %c = {M} copy(%p); %n = {M} negate(%p); ROOT %t = ({M}, {M}) tuple(%n, %c)",
    ),
    "on another stream": program(
        f"%s = (({M}), {M}) async-start(%m), calls=%helper; %u = (({M}), {M}) async-update(%s);"
        f"ROOT %d = {M} async-done(%u)",
        f"%p = {M} parameter(0); ROOT %c = {M} copy(%p)",
    ),
    "in a command buffer": program(
        f"ROOT %c = {M} call(%m), to_apply=%helper", f"%p = {M} parameter(0); ROOT %c = {M} copy(%p)"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_copy_is_found_in_each_form(form):
    assert copies(FORMS[form], 1 << 20) == [COPY]
    assert copies(FORMS[form], 1 << 22) == []


@pytest.mark.parametrize(
    ("mask", "kept", "is_free_on_a_cpu"), [("", "", True), ("1024", "0", True), ("512", "1", False)]
)
def test_a_select_rewrites_the_state_unless_a_cpu_can_skip_its_rows(mask, kept, is_free_on_a_cpu):
    text = program(
        f"ROOT %f = {M} fusion(%m), kind=kLoop, calls=%helper",
        f"%p = {M} parameter(0); %k = pred[{mask}] constant(0); %z = {M} iota(), iota_dimension=0;"
        f"%b = pred[1024,512] broadcast(%k), dimensions={{{kept}}}; ROOT %s = {M} select(%b, %z, %p)",
    )
    assert copies(text, 1) == [COPY._replace(how="select")]
    assert len(copies(text, 1, is_cpu=True)) == (not is_free_on_a_cpu)


def test_a_prefetch_is_a_copy_only_if_the_state_comes_back_through_it():
    fetch = f"%s = ({FAST}, {TILED}, u32[]) copy-start(%m); %d = {FAST} copy-done(%s);"
    assert copies(program(fetch + f"ROOT %n = {TILED} negate(%d)", kind=TILED), 1) == []
    found = copies(program(fetch + f"ROOT %c = {TILED} copy(%d)", kind=TILED), 1)
    assert [(copy.argument, copy.every_step) for copy in found] == [("memory", True)] * 2


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "a new format",
        program(f"ROOT %c = {M} copy(%lost)"),
        program(f"ROOT %c = {M} copy(m)"),
        program(f"ROOT %d = {M} copy-done(%m)"),
        program(f"%c = {M} copy<new>(%m); ROOT %k = f32[] constant(0)"),
        program(f"ROOT %c = {M} copy(%m)").replace("op_name", "label"),
    ],
)
def test_what_is_not_understood_is_unknown(text):
    assert copies(text, 1) is None
