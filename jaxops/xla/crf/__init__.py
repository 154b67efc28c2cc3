"""The recursions of a linear-chain CRF, on emissions [B, T, N] and flags `valid` [B, T].

Each carries a message: for every tag, the score of arriving there at the next valid step. The
first message is the start scores, and a step that is not valid passes its message on unchanged,
so no step is special. Each step takes out its largest score, so that precision does not decay with
length.
"""
