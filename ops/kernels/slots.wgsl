{#
Macros that share out loads: each invocation has every `threads`-th slot. The caller is given the slot's
number in the invocation, its place as u32, and a `guard` that keeps out the slots past the last.
#}

{# The place is a line and a vector of it. #}
{% macro in_lines(lines, width, threads) %}
{% for n in range((lines * width + threads - 1) // threads) %}
{% set slot = "u32(lane + %d)" % (n * threads) %}
{% set guard = "if (%s < %du) " % (slot, lines * width) if (n + 1) * threads > lines * width else "" %}
{{ caller(n, "(%s / %du)" % (slot, width), "(%s %% %du)" % (slot, width), guard) -}}
{% endfor %}
{% endmacro %}

{# A slot past the last has the place of an earlier one, so it can be loaded with no guard. #}
{% macro wrapping(count, threads) %}
{% for n in range((count + threads - 1) // threads) %}
{% set slot, over = "(u32(lane) + %du)" % (n * threads), (n + 1) * threads > count %}
{{ caller(n, "(%s %% %du)" % (slot, count) if over else slot, "if (lane < %d) " % (count - n * threads) if over else "") -}}
{% endfor %}
{%- endmacro %}
