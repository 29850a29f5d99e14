"""Finding a template's switches: the variables that it only ever takes as true or false."""

from collections import defaultdict
from collections.abc import Iterator

from jinja2 import nodes

AS_BOOLEAN, AS_DATA = "as a boolean", "as data"
_EXISTENCE_TESTS = ("defined", "undefined", "none")


def find_switches(tree: nodes.Template) -> set[str]:
    uses: dict[str, set[str]] = defaultdict(set)
    for name, use in _uses(tree, None):
        uses[name].add(use)

    def ends_in(name: str, seen: set[str]) -> set[str]:
        """A use may be the name that the value is copied to, whose own uses then count."""
        seen.add(name)
        copies = uses.get(name, set()) - {AS_BOOLEAN, AS_DATA} - seen
        own = uses.get(name, set()) & {AS_BOOLEAN, AS_DATA}
        return own.union(*(ends_in(copy, seen) for copy in copies))

    return {name for name in uses if ends_in(name, set()) == {AS_BOOLEAN}} - _own_names(tree)


def _own_names(tree: nodes.Template) -> set[str]:
    """Those that the template sets before it reads them, and not from themselves."""
    first: dict[str, nodes.Name] = {}
    for name in tree.find_all(nodes.Name):
        first.setdefault(name.name, name)
    return {
        each.target.name
        for each in tree.find_all(nodes.Assign)
        if isinstance(each.target, nodes.Name)
        and first[each.target.name] is each.target
        and sum(name.name == each.target.name for name in each.find_all(nodes.Name)) == 1
    }


def _uses(node: nodes.Node, use: str | None) -> Iterator[tuple[str, str]]:
    """Each name under `node` with its use, given the `use` that is made of `node`'s own value."""
    if name := _name_of(node):
        if use:
            yield name, use
        if isinstance(node, nodes.Name):
            return
    for field in node.fields:
        for child in node.iter_child_nodes(only=(field,)):
            yield from _uses(child, _use_of(node, field, use))


def _use_of(node: nodes.Node, field: str, use: str | None) -> str | None:
    """What `node` does with the value in one of its fields. None says nothing either way."""
    match node, field:
        case (nodes.Not(), _) | (_, "test"):
            return AS_BOOLEAN
        case (nodes.And() | nodes.Or() | nodes.CondExpr(), _):
            return use
        case (nodes.Filter(name="default" | "d"), "node"):
            return use
        case (nodes.Assign(target=target), "node"):
            return _name_of(target) or AS_DATA
        case (nodes.Assign(), "target"):
            return None
        case (nodes.Test(name=test), "node") if test in _EXISTENCE_TESTS:
            return None
        case (nodes.Test(name="true" | "false" | "boolean"), "node"):
            return AS_BOOLEAN
        case (nodes.Test(args=[nodes.Const(value=bool())]), "node"):
            return AS_BOOLEAN
        case (nodes.Compare(ops=[nodes.Operand(expr=nodes.Const(value=bool()))]), "expr"):
            return AS_BOOLEAN
    return AS_DATA


def _name_of(node: nodes.Node) -> str | None:
    """A variable, or a field of a namespace."""
    match node:
        case nodes.Name(name=name):
            return name
        case (
            nodes.NSRef(name=name, attr=attr) | nodes.Getattr(node=nodes.Name(name=name), attr=attr)
        ):
            return f"{name}.{attr}"
    return None
