"""The standard library's names that an output pickle may contain: those that only construct data.

Loading executes every call in a pickle, and a function that is passed as an argument may be called too.
"""

import re
import sys
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from typing import Any

from ..errors import create_stored_call_error
from .nodes import Call, Global

_CONSTRUCTORS = re.compile(
    r"""builtins\.(bool|bytearray|bytes|complex|dict|float|frozendict|frozenset|int|list|object|range|set
        |slice|str|tuple|\w+(Error|Warning))
    |collections\.(ChainMap|Counter|OrderedDict|UserDict|UserList|defaultdict|deque)
    |datetime\.(date|datetime|time|timedelta|timezone)|decimal\.Decimal|fractions\.Fraction|time\.struct_time
    |pathlib(\._local)?\.\w*Path|types\.(GenericAlias|SimpleNamespace)|argparse\.Namespace
    |array\.(array|_array_reconstructor)
    |copyreg\.(_reconstructor|__newobj__|__newobj_ex__)|functools\.partial|itertools\.(count|cycle)
    |_?io\.(BytesIO|StringIO)|_codecs\.encode|logging\.getLogger|random\.Random|re\._compile|uuid\.UUID
    |_?operator\.itemgetter|dataclasses\._MISSING_TYPE|contextlib\.nullcontext""",
    re.VERBOSE,
)
# Configs refer to these, as in mode=max. A pickle may name them, but not call them.
_REFERENCES = re.compile(
    r"""builtins\.(Ellipsis|NotImplemented|abs|all|any|len|max|min|print|round|sorted|sum|getattr|type)
    |_?operator\.(add|sub|mul|truediv|neg|lt|le|gt|ge|eq|ne|getitem)
    |(typing|collections\.abc)\.[A-Z]\w+|math\.[a-z]\w+""",
    re.VERBOSE,
)


def validate_global(node: Global) -> None:
    name = _get_stdlib_name(node)
    if name and not _CONSTRUCTORS.fullmatch(name) and not _REFERENCES.fullmatch(name):
        raise create_stored_call_error(name)


def validate_call(node: Call) -> None:
    if isinstance(node.callee, Call) and not _is_nested_class(node.callee):
        raise create_stored_call_error(f"{node.callee.path}(...)")
    name = _get_stdlib_name(node.callee)
    if name and not _CONSTRUCTORS.fullmatch(name) and not _is_lookup_call(name, node.arguments):
        raise create_stored_call_error(name)


def _get_stdlib_name(node: Any) -> str | None:
    """Return the name that a loader resolves `node` to, if it is in the standard library."""
    if not isinstance(node, Global):
        return None
    renamed = (IMPORT_MAPPING.get(node.module, node.module), node.name)  # from Python 2's names
    module, name = NAME_MAPPING.get((node.module, node.name), renamed)
    # A dotted name can reach a module through any other that imports it.
    roots = {module.partition(".")[0], *name.split(".")[:-1]}
    return f"{module}.{name}" if roots & sys.stdlib_module_names else None


def _is_lookup_call(name: str, arguments: Any) -> bool:
    match name, arguments:
        case "builtins.getattr", (owner, str(attribute)):  # an enum member, a nested class or a method
            owner_class = owner.callee if isinstance(owner, Call) else owner
            is_third_party = isinstance(owner_class, Global) and not _get_stdlib_name(owner_class)
            return (is_third_party or _is_nested_class(owner)) and not attribute.startswith("__")
        case "_operator.getitem" | "operator.getitem", (Global(module="typing"), _):  # as in List[int]
            return True
        case "builtins.type", (None,):
            return True
    return False


def _is_nested_class(node: Any) -> bool:
    """Return whether `node` is the `getattr` call by which protocol 2 refers to a nested class."""
    match node:
        case Call(path="builtins.getattr", arguments=(_, str(name))):
            return name[:1].isupper()
    return False
