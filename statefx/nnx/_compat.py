"""What statefx needs to know of the private fields and methods of NNX's modules and Variables."""

from typing import Any

from flax import nnx
from flax.nnx import pytreelib, variablelib
from flax.typing import HashableMapping

from statefx._objects import containers

KINDS = (nnx.Variable, nnx.Pytree, variablelib.HijaxVariable)
VALUE, METADATA, STATE = "_raw_value", "_var_metadata", "_pytree__state"

VARIABLE, NODE, HIJAX = containers.slot(VALUE), containers.ATTRIBUTES, containers.empty()
LAYOUTS: dict[type, containers.Layout | None] = {
    variablelib.HijaxVariable: HIJAX,
    nnx.Variable: VARIABLE,
    nnx.Pytree: NODE,
    # What every module holds beside its fields.
    pytreelib.PytreeState: None,
    HashableMapping: None,
}


def is_variable(value: object) -> bool:
    return issubclass(type(value), nnx.Variable)


def is_object(value: object) -> bool:
    return issubclass(type(value), KINDS)


def is_bridge(kind: type) -> bool:
    """Whether modules of this type run linen code, which replaces Variables where NNX would write to them."""
    return issubclass(kind, nnx.bridge.ToNNX | nnx.bridge.Module)


def label(owner_name: str, owner: Any, key: str) -> str:
    """The name of a module's attribute, or of a Variable's slot."""
    return owner_name if is_variable(owner) else f"{owner_name}.{key}"


def is_bookkeeping(name: str) -> bool:
    return name.startswith("_pytree__")


def is_data(owner: Any, name: str) -> bool:
    """Whether an attribute of a module, or a slot of a Variable, is traced rather than static."""
    return name == VALUE if is_variable(owner) else bool(vars(owner).get("_pytree__nodes", {}).get(name))


def fields(node: nnx.Pytree) -> list[tuple[str, Any]]:
    return [item for item in vars(node).items() if not is_bookkeeping(item[0])]


class Watchful(nnx.Module):
    """A module that is told when it is taken apart and put together, as it is by any transform."""

    def _before_flatten(self) -> None:
        raise NotImplementedError

    def _after_unflatten(self) -> None:
        raise NotImplementedError

    def _graph_node_flatten(self) -> Any:
        self._before_flatten()
        return super()._graph_node_flatten()

    def _pytree__flatten(self) -> Any:
        self._before_flatten()
        return super()._pytree__flatten()

    def _pytree__flatten_with_paths(self) -> Any:
        self._before_flatten()
        return super()._pytree__flatten_with_paths()

    def _graph_node_init(self, attributes: Any) -> None:
        super()._graph_node_init(attributes)
        self._after_unflatten()

    @classmethod
    def _pytree__unflatten(cls, static: Any, node_attrs: Any) -> Any:
        module = super()._pytree__unflatten(static, node_attrs)
        module._after_unflatten()
        return module
