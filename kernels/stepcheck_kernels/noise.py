"""The numbers behind sampling's noise. The kernel and its twin share them, and so draw alike.

A line of logits has a key of two 32-bit words. A token's noise is a hash of the key and the token:

    bits = (token ^ key[0]) * FIRST
    bits = ((bits ^ bits >> 16) + key[1]) * SECOND
    bits = (bits ^ bits >> 15) * THIRD

The top 31 bits make a uniform number `u`, and `-log(-log(1 - u))` is Gumbel noise. A token wins on
a small `u`, which is where floats are finest, so even the rarest tokens get their chance.
"""

FIRST, SECOND, THIRD = 0x7FEB352D, 0x2C1B3C6D, 0x297A2D39
STEP = 2.0**-31
BELOW_ONE = 1 - 2.0**-24

NO_TOKEN = -1
"""Sampled from a line that holds NaN or infinity, or that forbids every token."""
