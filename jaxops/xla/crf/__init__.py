"""The recursions of a linear-chain CRF, on emissions [B, T, N] and flags `valid` [B, T].

Each recursion carries a message: for every tag, the score of arriving there at the next valid step.
The first message is the start scores, and an invalid step passes its message on unchanged, so no
step is special. Each step subtracts its largest score, so that precision does not decay with
length.
"""
