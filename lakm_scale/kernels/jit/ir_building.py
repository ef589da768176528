"""Variables, loops and calls in LLVM IR, through the public API of llvmlite."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir


def make_variable(builder: Any, initial_value: Any) -> Any:
    """A stack slot that is set to `initial_value` at the builder's position."""
    with builder.goto_entry_block():  # LLVM promotes only the slots of the entry block to registers
        slot = builder.alloca(initial_value.type)
    builder.store(initial_value, slot)
    return slot


@contextmanager
def emit_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Repeat the enclosed code `count` times, which may be zero. Yields the loop index."""
    preheader = builder.block
    header = builder.append_basic_block()
    body = builder.append_basic_block()
    exit_block = builder.append_basic_block()
    builder.branch(header)
    builder.position_at_end(header)
    index = builder.phi(count.type)
    index.add_incoming(count.type(0), preheader)
    builder.cbranch(builder.icmp_signed("<", index, count), body, exit_block)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, count.type(1), flags=["nsw"]), builder.block)
    builder.branch(header)
    builder.position_at_end(exit_block)


def emit_call(builder: Any, name: str, result_type: Any, arguments: list[Any]) -> Any:
    """Call the function or LLVM intrinsic `name`, which is declared on its first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments)
