"""Each row times its expert's weight: a task gathers a block of rows for `linear`'s kernel."""

from collections.abc import Iterator

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span, branch, loop, vectors, when
from jaxops.llvm.codegen.tasks import Kernel, Task
from jaxops.llvm.codegen.values import Value, index, lanes, minimum


def kernel(matmul: Kernel, block: int, task: Task) -> None:
    """Takes `matmul`'s sizes `span` and `spans`, and the blocks of `numerics.routing.Routes`.

    A block has at most `block` rows. "sources" and "targets" give each place's row of x and of y.
    """
    buffers, spans, span = task.buffers, task.sizes["spans"], task.sizes["span"]
    x, y = buffers["x"].specialized(), buffers["y"].specialized()
    number, piece = task.number // spans, task.number % spans
    expert, first, rows = (index(buffers[name][number]) for name in ("expert", "first", "count"))
    inputs, outputs = x.traced_shape[1], y.traced_shape[1]
    own_x, own_y = task.scratch("rows", block, inputs), task.scratch("results", 1, block, outputs)
    start = piece * span

    def results() -> Iterator[tuple[Value, Buffer, Span]]:
        for row in loop(0, rows):
            target = y.at(buffers["targets"][first + row])
            end = minimum(start + span, outputs // lanes() * lanes())
            for column in loop(start, end, lanes()):
                yield row, target, Span(column, lanes())
            if rest := outputs % lanes():
                with when(start + span >= outputs):
                    yield row, target, Span(outputs - rest, rest)

    with when(rows > 0):
        for is_expert in branch(expert < buffers["weight"].shape[0]):
            if is_expert:
                for row in loop(0, rows):
                    source = x.at(buffers["sources"][first + row])
                    for columns in vectors(inputs, unroll=4):
                        own_x[row, columns] = source[columns]
                # From here on, the task is one of a `linear` with these rows and this weight.
                stored = (name for name in ("weight", "scale", "offset") if name in buffers)
                task.buffers = {name: buffers[name].at(expert) for name in stored}
                task.buffers |= {"x": own_x.part(0, rows), "y": own_y}
                task.sizes |= {"rows": rows, "blocks": index(1), "depth": index(inputs)}
                task.number = piece
                matmul(task)
            for row, target, columns in results():
                target[columns] = own_y[0, row, columns] if is_expert else 0
