"""An engine in another process, behind JSON lines on its stdin and stdout.

See docs/reference/protocol.md.

The suite's side is `client`. `server` is the other side for a Python adapter. It runs in the
engine's interpreter, so it imports no package but attrs and numpy.
"""
