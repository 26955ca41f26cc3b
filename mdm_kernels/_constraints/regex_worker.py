"""A program that turns the regex on its stdin into an automaton over bytes, with outlines-core.

Some short patterns have billions of states, and the library can be neither limited nor interrupted. A process can.
"""

import json
import sys

MOST_BYTES = 2**30
MOST_SECONDS = 5

if __name__ == "__main__":
    import outlines_core

    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for kind, most in ((resource.RLIMIT_AS, MOST_BYTES), (resource.RLIMIT_CPU, MOST_SECONDS)):
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most, most) if not 0 <= hard < most else (hard, hard))
    vocabulary = outlines_core.Vocabulary(256, {bytes([byte]): [byte] for byte in range(256)})
    try:
        index = outlines_core.Index(json.load(sys.stdin), vocabulary)
    except ValueError as error:
        print(json.dumps({"error": str(error)}))
    else:
        rows = index.get_transitions()
        # The pattern opens with a line end, and the state after that becomes state 0. Byte 256 ends the text.
        start = rows[index.get_initial_state()].get(ord("\n"))
        numbers = {state: number for number, state in enumerate(dict.fromkeys([start, *rows]))}
        edges = [{byte: numbers.get(target, -1) for byte, target in rows.get(state, {}).items()} for state in numbers]
        print(json.dumps({"edges": [([*row], [*row.values()]) for row in edges]}))
