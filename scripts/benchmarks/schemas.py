"""Decoding under a JSON schema, as a share of the free rate.

    python scripts/benchmarks/schemas.py PROGRAM

The program is a generator with a tokenizer. Both kinds of reply have the same number of tokens.
"""

import statistics
import sys

import wgtorch

TOKENS, ROUNDS = 256, 7
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "nurse"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
REQUESTS = {
    "free": {"min_new_tokens": TOKENS},
    "schema": {"schema": {"type": "array", "items": PERSON, "minItems": 100}},
}


def main(path: str) -> None:
    rates: dict[str, list[float]] = {name: [] for name in REQUESTS}
    with wgtorch.Generator(wgtorch.load(path)) as generator:
        for _ in range(1 + ROUNDS):
            for name, request in REQUESTS.items():
                reply = generator.complete("Some people:", max_new_tokens=TOKENS, **request)
                rates[name].append(reply.finish().outcome.tokens_per_second)
    free, fitted = (statistics.median(each[1:]) for each in rates.values())
    print(
        f"free: {free:,.0f} tokens a second. With a schema: {fitted:,.0f}, or {fitted / free:.0%}."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
