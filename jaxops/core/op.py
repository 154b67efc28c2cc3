"""The description of an op that has several implementations.

Every implementation takes the same canonical operands and static options, by name, and returns the
same tuple of outputs. An operand or option that is None is left out of the call. An implementation
that lacks a name which is in the call refuses it, so none is ever ignored. An operand may be a
tuple of arrays. Their labels and gradients go by `name.0`, `name.1` and so on.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jax import Array

from jaxops.core import sharding
from jaxops.core.backends import Implementation, Passes

# The labels of each operand's axes, by name, and of each output's.
Layout: TypeAlias = tuple[Mapping[str, sharding.Labels], Sequence[sharding.Labels]]


@dataclasses.dataclass(frozen=True)
class Saving:
    """How an op's forward pass changes when a backward pass may follow.

    A backward pass runs on the back end of its forward pass, or on a later one in the table. So a
    forward pass may leave a saved value empty if no later backward pass would read it.

    Attributes:
        options: set for that pass, whose outputs the backward pass then gets.
        outputs: gives the usual outputs from those, and from the operands and options by name.
    """

    options: Mapping[str, Any]
    outputs: Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Op:
    """The implementations of one op.

    Attributes:
        reference: the obvious formula.
        layout: labels the axes, given whichever operands and options it names. `vmap` merges its
            axis into one that is labelled "batch", so that a shared weight gets one gradient.
        implementations: the others, by back end. A kernel is given as a function that imports it,
            which is called only where its back end is available.
        hints: the operands and options that only serve speed. An implementation may lack them.
        opaque: false if JAX may differentiate, map and shard the XLA form as it stands.
        broadcasts: whether all operands share leading batch axes, on which all but the first
            may have size 1. `vmap` then adds a batch axis and leaves the code as it is.
        loops_over_batch: see `OpaqueCall`. With `broadcasts`, batch axes may be symbolic.
        outlined: see `OpaqueCall`.
        saving: see `Saving`.
        checkpoint_names: what a policy of `jax.checkpoint` calls the outputs.
        join: see `sharding.Join`. A backward pass then gets the joined outputs.
    """

    reference: Callable[..., Sequence[Array]]
    layout: Callable[..., Layout]
    implementations: Mapping[Implementation, Passes[Any] | Callable[[], Passes[Any]]] = (
        dataclasses.field(default_factory=dict)
    )
    hints: frozenset[str] = frozenset()
    opaque: bool = True
    broadcasts: bool = False
    loops_over_batch: bool = False
    outlined: bool = False
    saving: Saving | None = None
    checkpoint_names: tuple[str, ...] = ()
    join: sharding.Join | None = None

    def passes(self, name: Implementation) -> Passes[Any] | None:
        """Returns the implementation on a back end, or None for the reference."""
        found = self.implementations.get(name)
        return found() if callable(found) else found
