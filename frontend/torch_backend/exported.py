"""`wl.compile` of a model that `torch.export` has captured: one function, with no op left to PyTorch."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram, default_decompositions
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import TreeSpec
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, f64, i1, i64
from xdsl.ir import SSAValue

from ...errors import CompileError
from ..compile import compile
from ..model import ModelProgram, Signature, Tree
from .decompositions import decompositions
from .formulas import ClosedTranslation
from .symbols import example, expression, is_tensor, memory_order, tensors_of
from .table import MUST_COMPILE, RULES, ResultMetadata, Unsupported, translates
from .translate import location_of, name_of

aten = torch.ops.aten
_SCALAR_TYPES = {torch.SymInt: i64, torch.SymFloat: f64, torch.SymBool: i1}
_QUERIES = ("sym_", "_assert_tensor_metadata")  # They take a tensor, and touch none of its elements.


@translates("scaled_dot_product_attention")
def _attention(
    result: ResultMetadata,
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    fused = RULES[aten._scaled_dot_product_efficient_attention.default]
    return fused(result, q, k, v, attn_mask, False, dropout_p, is_causal, scale=scale)[0]


def _decomposed(model: ExportedProgram) -> ExportedProgram:
    """Attention stays whole where it can. On `meta`, PyTorch would widen its operands to f32."""
    table: dict[Any, Callable[..., Any]] = default_decompositions().materialize()
    attention = table[aten.scaled_dot_product_attention.default]

    def whole_attention(*arguments: Any, **keywords: Any) -> Any:
        q, k, v = arguments[:3]
        has_dropout = keywords.get("dropout_p", arguments[4] if len(arguments) > 4 else 0)
        is_plain = q.ndim == k.ndim == v.ndim == 4 and not has_dropout
        return NotImplemented if is_plain else attention(*arguments, **keywords)

    table = {op: rule for op, rule in table.items() if op not in RULES or op._can_decompose()}
    # Export makes a composite op's entry its kernel, so that entry must not call the op to see its layout.
    table |= {op: rule.args[-1] if op._can_decompose() else rule for op, rule in decompositions().items()}
    table[aten.scaled_dot_product_attention.default] = whole_attention
    return model.run_decompositions(table)


def _tree(spec: TreeSpec, leaves: Iterator[Tree]) -> Tree:
    """A class that the model defines becomes a dictionary if its parts have names, and else a tuple."""
    if spec.is_leaf():
        return next(leaves)
    parts, keys = [_tree(child, leaves) for child in spec.children()], spec.context
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # A dataclass's names come first.
        keys = keys[0]
    if isinstance(keys, list) and len(keys) == len(parts) and all(isinstance(x, str | int) for x in keys):
        return ["dict", parts, keys]
    return ["list" if spec.type is list else "tuple", parts]


def _constant(value: Any) -> Tree:
    if not isinstance(value, int | float | str | None):
        raise CompileError(f"a program takes and gives tensors, numbers, strings and None, not {value!r}")
    return ["constant", value]


def _make_row_major(node: Node) -> None:
    """A caller's arrays have their axes in the model's order, whatever strides the example had."""
    if is_tensor(node):
        with example(node).fake_mode:
            node.meta["val"] = example(node).new_empty(example(node).shape)


def _refusal(node: Node, reason: object) -> CompileError:
    place = location_of(node)
    op, called = str(node.target).removesuffix(".default"), name_of(node)
    return CompileError(
        f"{place.filename.data}:{place.line.data}: "
        f"{called}{f' needs {op}, which' * (op != called)} cannot be compiled: {reason}; "
        'write it with other ops, or use torch.compile(model, backend="warploom"), which leaves it to PyTorch'
    )


def _add(translation: ClosedTranslation, node: Node) -> None:
    """Numbers are worked out from their formulas, by the ops that use them."""
    reads_tensors = any(map(tensors_of, node.all_input_nodes))
    if node.target is aten._assert_scalar.default:
        condition: Any = example(node.args[0]) if isinstance(node.args[0], Node) else node.args[0]
        translation.require(expression(condition), str(node.args[1]))
    elif node.target is aten._assert_async.msg:
        translation.check(node.all_input_nodes[0], str(node.args[1]), location_of(node))
    elif node.target in RULES or (node.target is operator.getitem and is_tensor(node)):
        node.meta[MUST_COMPILE] = True
        translation.add(node)
    elif tensors_of(node) or (
        reads_tensors and not getattr(node.target, "__name__", "").startswith(_QUERIES)
    ):
        raise Unsupported("warploom has no rule for it")


def _require_ranges(translation: ClosedTranslation, model: ExportedProgram, inputs: Sequence[Node]) -> None:
    """As in PyTorch, a lower bound of 2 lets 0 and 1 pass, since tracing assumes it of every extent."""
    for node in inputs:
        for axis, size in enumerate(example(node).shape if is_tensor(node) else [example(node)]):
            if (bounds := model.range_constraints.get(formula := expression(size))) is None:
                continue
            what = f"axis {axis} of `{node.name}`" if is_tensor(node) else f"`{node.name}`"
            for relation, word, bound in (sympy.Ge, "least", bounds.lower), (sympy.Le, "most", bounds.upper):
                if bound.is_Integer and (relation is sympy.Le or bound > 2):
                    message = f"the model was exported for {what} being at {word} {bound}"
                    translation.require(relation(formula, bound, evaluate=False), message)


def _guards(model: ExportedProgram) -> list[Any]:
    """What tracing assumed of the symbols. A model from a file has it only as code, which is run here."""
    inputs = zip(model.graph_signature.input_specs, model.graph.find_nodes(op="placeholder"))
    values = [example(node) for spec, node in inputs if spec.kind == InputKind.USER_INPUT]
    numbers = [size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    symbolic = [number for number in numbers if isinstance(number, torch.SymInt)]
    if not symbolic:
        return []
    if getattr(model, "_guards_code", None) and (check := getattr(model.module(), "_guards_fn", None)):
        check(*values)
    shapes, known = symbolic[0].node.shape_env, {s for x in symbolic for s in expression(x).free_symbols}
    guards = dict.fromkeys(shapes.replace(guard.expr) for guard in shapes.guards)
    return [guard for guard in guards if guard.free_symbols <= known]


def _finished(translation: ClosedTranslation, results: Sequence[Node]) -> ModuleOp:
    """It returns the tensors, and then the numbers."""
    numbers: list[SSAValue] = [
        translation.part(expression(example(node)), _SCALAR_TYPES[type(example(node))])
        for node in results
        if not is_tensor(node)
    ]
    module = translation.finish([node for node in results if is_tensor(node)])
    function, end = module.body.block.first_op, translation.graph.block.last_op
    assert isinstance(function, func.FuncOp) and end is not None
    end.operands = [*end.operands, *numbers]
    function.update_function_type()
    return module


def compile_model(model: ExportedProgram, options: dict[str, Any]) -> ModelProgram:
    """The weights that are bound share their memory with the model's own."""
    state: dict[Any, Any] = model.state_dict | model.constants
    call_spec = model.call_spec
    assert call_spec.in_spec is not None and call_spec.out_spec is not None
    (positional, by_keyword), out_spec = call_spec.in_spec.children(), call_spec.out_spec
    names = getattr(model.module_call_graph[0].signature, "forward_arg_names", None)
    names = names or [*(f"arg{k}" for k in range(positional.num_children)), *by_keyword.context]
    model, exported = _decomposed(model), model
    graph, signature = model.graph, model.graph_signature
    graph.eliminate_dead_code()

    sources = list(zip(signature.input_specs, graph.find_nodes(op="placeholder")))
    returned: Any = graph.output_node().args[0]
    targets = {spec.target or node.name: node for spec, node in sources}
    writes, results = dict[Node, Node](), []
    for spec, value in zip(signature.output_specs, returned):
        if spec.kind == OutputKind.USER_OUTPUT:
            is_fixed = isinstance(value, Node) and isinstance(example(value), int | float | None)
            results.append(example(value) if is_fixed else value)
        elif spec.target in targets:
            writes[targets[spec.target]] = value

    given = [(spec, node) for spec, node in sources if spec.kind == InputKind.USER_INPUT]
    tensors = [node for _, node in given if is_tensor(node)]
    integers = [node for _, node in given if isinstance(example(node), torch.SymInt)]
    bound = {
        node: state[spec.target].detach().permute(memory_order(example(node)))
        for spec, node in sources
        if spec.kind != InputKind.USER_INPUT and is_tensor(node) and (node.users or node in writes)
    }
    for node in tensors:
        _make_row_major(node)
    extents = {expression(size) for node in graph.nodes for x in tensors_of(node) for size in x.shape}
    try:
        translation = ClosedTranslation([*tensors, *bound], dict.fromkeys(extents, 0), writes.keys())
    except Unsupported as error:
        raise CompileError(f"the model's inputs and weights cannot be passed to a program: {error}") from None
    arguments = dict(zip([*tensors, *bound], translation.graph.block.args))
    weights = {arguments[node].index: weight for node, weight in bound.items()}
    if not arguments:  # It takes an empty array, whose device it runs on.
        device = next((x.device for node in graph.nodes for x in tensors_of(node)), None)
        weights[0] = torch.empty(0, 0, dtype=torch.bool, device=device)
    arguments |= {node: translation.integer(node) for node in integers}
    for node, argument in arguments.items():
        argument.name_hint = node.name
    try:
        _require_ranges(translation, model, [*tensors, *integers])
        for guard in _guards(exported):
            translation.require(guard, f"the model was exported for sizes with {guard}")
    except Unsupported as error:
        raise CompileError(f"the sizes that the model was exported for cannot be checked: {error}") from None
    for node in graph.nodes:
        try:
            if node.op == "call_function":
                _add(translation, node)
        except Unsupported as error:
            raise _refusal(node, error) from None
    for target, value in writes.items():
        translation.write(target, value)

    computed = sorted(
        dict.fromkeys(x for x in results if isinstance(x, Node)), key=lambda x: not is_tensor(x)
    )
    for node in computed:
        _make_row_major(node)
    function = compile(_finished(translation, computed), **options)
    taken = (
        ["leaf", arguments[node].index]
        if node in arguments
        else _constant(getattr(spec.arg, "value", spec.arg))
        for spec, node in given
    )
    leaves = [["leaf", computed.index(x)] if isinstance(x, Node) else _constant(x) for x in results]
    description = Signature(
        names,
        [_tree(child, taken) for child in (*positional.children(), *by_keyword.children())],
        _tree(out_spec, iter(leaves)),
        list(weights),
        None if translation.seed is None else translation.graph.block.args.index(translation.seed.value),
    )

    def results_of(found: Sequence[Any]) -> Any:
        return out_spec.unflatten([found[x] if kind == "leaf" else x for kind, x in leaves])

    return ModelProgram(function, description, list(weights.values()), results_of)
