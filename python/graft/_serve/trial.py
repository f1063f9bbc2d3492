"""A program that compiles the grammar on its stdin, within limits.

A small schema can overflow the compiler's stack, or take it any time and memory.
Only a process can be given up on then.
"""

import resource
import sys

import llguidance

SECONDS = 3
MEMORY_BYTES = 2 << 30
# Less than any thread of the server has, so that what passes here is safe there.
STACK_BYTES = 4 << 20


def main() -> None:
    for kind, wanted in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, SECONDS),
        (resource.RLIMIT_DATA, MEMORY_BYTES),
        (resource.RLIMIT_STACK, STACK_BYTES),
    ):
        _, most = resource.getrlimit(kind)
        limit = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
        resource.setrlimit(kind, (limit, limit))
    llguidance.LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())


if __name__ == "__main__":
    main()
