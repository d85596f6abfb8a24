"""Optional dependencies."""

import importlib


def require(module: str, extra: str, adapter: str) -> None:
    """Imports an optional dependency, or says how to install it."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (module, module.partition(".")[0]):
            raise
        package = "dm-haiku" if extra == "haiku" else extra
        raise ModuleNotFoundError(
            f"statefx.{adapter} needs {package}. Run `pip install {package}`, "
            f"or install statefx with its extra: statefx[{extra}].",
            name=error.name,
        ) from error
