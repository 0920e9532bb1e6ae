"""Recognises the function with which a module rotates its queries and keys.

`purity` tells from its code that a function can safely be run, `probe` finds what it computes,
`forms` does the same on the kernel, and `recognise` gives the module a copy of its forward whose
private globals name that replacement.
"""

from fusezoo.layers._swap.rotation.recognise import match_rotation

__all__ = ["match_rotation"]
