"""The one kernel behind the reductions, softmax and the norm layers.

An op describes itself as a `program.Program`, and `schedule.run` runs it:

    program.py    what an op supplies: combining steps, and a map over the elements
    combiners.py  the combining steps
    space.py      any shapes and axes, merged into a few dimensions; which calls are refused
    plan.py       how those are dealt out to blocks and threads
    window.py     loads, stores and reductions of the part that a block has in hand
    kernel.py     the kernel
    schedule.py   which kernels a program needs, and `vmap`
"""
