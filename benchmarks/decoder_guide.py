"""The gradients in [the guide](decoder.md), run from that page, with no hints. It needs the package `google-tunix`.

Half of the tokens are padding, and a sixth have a loss.
"""

import functools
import pathlib
import re
from collections.abc import Iterator
from typing import Any

from common import Row, ratio_row
from compare import race

TITLE = "The steps of the decoder guide"
GUIDE = pathlib.Path(__file__).resolve().parents[1] / "docs" / "decoder.md"


def rows(_: Any) -> Iterator[Row]:
    on_one_device = GUIDE.read_text(encoding="utf-8").partition("## 5.")[0]
    page: dict[str, Any] = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", on_one_device, re.DOTALL | re.MULTILINE)), page)
    changes = {
        "The loss under `rewrite`": ("rewritten", "model"),
        "And masks around the MLPs": ("masked", "model"),
        "And `dispatch`, in the model with experts": ("dispatched", "mixture"),
    }
    for label, (step, model) in changes.items():
        forms = {"statefx": page[step], "plain": page["plain"]}
        runs = {name: functools.partial(form, page[model], page["batch"]) for name, form in forms.items()}
        yield ratio_row(label, race(runs, 4), "plain")
