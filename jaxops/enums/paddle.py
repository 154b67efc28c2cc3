"""Paddle's enum of kernels, and its names for activations."""

from jaxops.enums._base import UpstreamEnum


class KernelType(UpstreamEnum):
    """Paddle's `jit::KernelType`. `jaxops.get_kernel` maps a member to its function."""

    NONE = 0
    VMUL = 1
    VADD = 2
    VADDRELU = 3
    VSUB = 4
    VSCAL = 5
    VADDBIAS = 6
    VRELU = 7
    VIDENTITY = 8
    VEXP = 9
    VSIGMOID = 10
    VTANH = 11
    LSTMCTHT = 12
    LSTMC1H1 = 13
    GRUH1 = 14
    GRUHTPART1 = 15
    GRUHTPART2 = 16
    CRFDECODING = 17
    LAYERNORM = 18

    def _upstream_name(self) -> str:
        return self.name.lower()

    def _names(self) -> tuple[str, ...]:
        return self.name, self._k_name()  # Later releases write kVRelu.


ACTIVATION_NAMES = {
    "": KernelType.VIDENTITY,
    **{
        prefix + name: KernelType[f"V{name.upper()}"]
        for name in ("relu", "identity", "exp", "sigmoid", "tanh")
        for prefix in ("", "v")
    },
}


def to_kernel_type(name: str) -> KernelType:
    """Returns the kernel of the activation called `name`, as Paddle does.

    Args:
        name: relu, identity, exp, sigmoid or tanh, in any case, with or without a leading "v".
            The empty string is identity. `KernelType.parse` reads the name of any kernel.

    Example:
        >>> jaxops.to_kernel_type("ReLU")
        <KernelType.VRELU: 7>
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be a string such as "relu", got {name!r}')
    if name.lower() not in ACTIVATION_NAMES:
        raise ValueError(
            f"name {name!r} is no activation; expected relu, identity, exp, sigmoid or tanh, "
            'with or without a leading "v"'
        )
    return ACTIVATION_NAMES[name.lower()]
